//! What an export holds, and how much of a stream is read.

use anyhow::Result;
use tiffin_store::{Like, describe};

use crate::world::*;

#[test]
fn an_export_holds_no_page_that_the_pod_has_since_overwritten() -> Result<()> {
    let world = World::new()?;
    // Two chunks that differ only in their secrets, and so become one.
    let mut memory = noise(1, MIB).repeat(2);
    let secrets = [noise(2, 64), noise(3, 64)];
    memory[..64].copy_from_slice(&secrets[0]);
    memory[MIB..][..64].copy_from_slice(&secrets[1]);
    let first = world.save("first", &memory, None)?;
    memory[..PAGE].fill(1);
    memory[MIB..][..PAGE].fill(0);
    let unchanged = [PAGE..MIB, MIB + PAGE..2 * MIB].map(|range| range.start as u64..range.end as u64);
    let second =
        world.save("second", &memory, Some(Like { part: first.part("memory").unwrap(), unchanged: &unchanged }))?;
    assert_eq!(second.added_bytes() as usize, 2 * PAGE);

    let found = |archive: &[u8]| secrets.iter().filter(|secret| archive.windows(64).any(|at| at == *secret)).count();
    let archive = world.export(&second)?;
    assert_eq!((found(&world.export(&first)?), found(&archive)), (2, 0));
    assert_eq!(entries(&archive)?.len(), 3);
    assert!(archive == world.export(&second)?);
    let elsewhere = World::new()?;
    assert!(unpack(&elsewhere.import("copy", &archive[..])?, "memory")? == memory);
    Ok(())
}

#[test]
fn an_import_reads_to_the_end_marker_and_a_description_only_the_manifest() -> Result<()> {
    let world = World::new()?;
    let archive = world.export(&world.save("first", &prose(1, MIB), None)?)?;
    let stream = [&archive, &b"rest"[..]].concat();
    let mut rest = &stream[..];
    assert_eq!(world.import("copy", &mut rest)?.description(), &description());
    assert_eq!(rest, b"rest");
    assert_eq!(describe(&archive[..512 + entries(&archive)?[0].1.len()])?, description());
    assert_fails(describe(&noise(1, PAGE)[..]), &["not of a tiffin snapshot"]);
    Ok(())
}
