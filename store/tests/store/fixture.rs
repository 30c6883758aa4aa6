//! Format 1 stays readable for good. `format-1.tar` was exported once, and is never written again.

use anyhow::Result;
use tiffin_store::Snapshot;

use crate::world::*;

const ARCHIVE: &[u8] = include_bytes!("format-1.tar");

/// Compresses, and has a hole and a short last page.
fn memory() -> Vec<u8> {
    [vec![1; PAGE], vec![0; 2 * PAGE], vec![2; PAGE], vec![3; 100]].concat()
}

/// Does not compress.
fn state() -> Vec<u8> {
    (0..128u8).flat_map(|number| *blake3::hash(&[number]).as_bytes()).collect()
}

fn assert_whole(snapshot: &Snapshot) -> Result<()> {
    assert_eq!(snapshot.description(), &description());
    assert_eq!(unpack(snapshot, "memory")?, memory());
    assert_eq!(unpack(snapshot, "state")?, state());
    assert_eq!(snapshot.size() as usize, 3 * PAGE + 100);
    Ok(())
}

#[test]
fn an_archive_of_format_1_opens_whole() -> Result<()> {
    let world = World::new()?;
    assert_whole(&world.import("copy", ARCHIVE)?)
}

/// A snapshot's directory has the same files as its archive.
#[test]
fn a_directory_of_format_1_opens_whole() -> Result<()> {
    let world = World::new()?;
    tar::Archive::new(ARCHIVE).unpack(world.directory("fixture"))?;
    assert_whole(&world.get("fixture")?)?;
    world.store.remove(TEAM, "fixture")?;
    assert!(world.is_empty()?);
    Ok(())
}
