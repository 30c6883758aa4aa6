//! A store that runs out of room.

use anyhow::Result;
use tiffin_store::{Budget, Like, Store};

use crate::world::*;

const TIGHT: Budget = Budget { bytes: 10 * MIB as u64, ..AMPLE };

#[test]
fn o4_a_write_that_meets_the_budget_halfway_leaves_nothing_and_its_retry_is_whole() -> Result<()> {
    let world = World::with(TIGHT)?;
    let mut memory = noise(1, 4 * MIB);
    let first = world.save("first", &memory, None)?;
    save(&world.store, "other", "ballast", &noise(2, 4 * MIB), None)?;
    memory[MIB..].copy_from_slice(&noise(3, 3 * MIB));
    let like = || Some(Like { part: first.part("memory").unwrap(), unchanged: &[0..MIB as u64] });

    let archive = World::new().and_then(|other| other.export(&other.save("second", &memory, None)?))?;
    for _ in 0..5 {
        assert_fails(world.save("second", &memory, like()), &["budget", "10 MiB"]);
        assert_fails(world.import("second", &archive[..]), &["budget", "10 MiB"]);
    }
    assert!(world.store.get(TEAM, "second")?.is_none());
    assert_eq!(world.pool()?.len(), 4);

    world.store.remove("other", "ballast")?;
    assert!(unpack(&world.save("second", &memory, like())?, "memory")? == memory);
    world.assert_tidy()
}

#[test]
fn what_is_stored_still_counts_after_a_restart() -> Result<()> {
    let world = World::with(TIGHT)?;
    world.save("first", &noise(1, 6 * MIB), None)?;
    let store = Store::open(world.root.path(), TIGHT)?;
    assert_fails(save(&store, TEAM, "second", &noise(2, 4 * MIB), None), &["budget"]);
    save(&store, TEAM, "second", &noise(2, 3 * MIB), None)?;
    Ok(())
}

#[test]
fn the_share_of_the_disk_that_must_stay_free_counts_too() -> Result<()> {
    let world = World::with(Budget { percent_to_leave_free: 101, ..AMPLE })?;
    assert_fails(world.save("first", b"x", None), &["budget", "101%"]);
    assert!(world.is_empty()?);
    Ok(())
}
