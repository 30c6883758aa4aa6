//! Objects that are spoilt after they were written.

use std::fs;

use anyhow::Result;
use tiffin_store::{Contents, Like, Reader, Snapshot};

use crate::world::*;

const PARTS: [&str; 3] = ["memory", "disk 1", "state"];

/// Raw and compressed chunks, two of them of equal length.
fn sample(world: &World, id: &str, seed: u64) -> Result<Snapshot> {
    let mut draft = world.store.begin(TEAM, Default::default())?;
    let sources = [noise(seed, 3 * PAGE), noise(seed + 1, 3 * PAGE), prose(seed + 2, 5000)];
    for (name, source) in PARTS.iter().zip(&sources) {
        let bytes = source.len() as u64;
        draft.add(name, Contents { source, bytes, data: &[0..bytes], like: None })?;
    }
    draft.commit(id, description())
}

/// Each way to spoil one of the objects: flipped, cut, grown, or swapped for another.
fn spoilt(objects: &Entries, index: usize) -> Vec<Vec<u8>> {
    let bytes = &objects[index].1;
    let flip = |at: usize| [&bytes[..at], &[bytes[at] ^ 0x10], &bytes[at + 1..]].concat();
    let mut ways: Vec<_> = (0..16).chain([bytes.len() - 1]).map(flip).collect();
    ways.extend([0, 7, 8, bytes.len() / 2, bytes.len() - 1].map(|length| bytes[..length].to_vec()));
    ways.push([bytes, &[0][..]].concat());
    ways.extend(objects.iter().map(|(_, other)| other.clone()).filter(|other| other != bytes));
    ways
}

fn restore(world: &World, id: &str) -> Result<()> {
    let snapshot = world.get(id)?;
    PARTS.iter().try_for_each(|name| unpack(&snapshot, name).map(drop))
}

#[test]
fn s11_each_spoilt_object_in_the_store_is_named() -> Result<()> {
    let world = World::new()?;
    let objects = entries(&world.export(&sample(&world, "victim", 1)?)?)?;
    assert_eq!(objects.len(), 4);
    for (index, (name, _)) in objects.iter().enumerate() {
        for bytes in spoilt(&objects, index).into_iter().map(Some).chain([None]) {
            let path = world.directory("victim").join(name);
            bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))?;
            assert_fails(restore(&world, "victim"), &["damaged", "victim", name]);
            assert_fails(world.get("victim").and_then(|victim| world.export(&victim)), &["damaged", name]);
            assert_eq!(world.store.list()?.len(), 1);
            world.store.remove(TEAM, "victim")?;
            assert!(world.is_empty()?);
            sample(&world, "victim", 1)?;
        }
    }
    sample(&world, "other", 1)?;
    fs::copy(world.directory("other").join("manifest"), world.directory("victim").join("manifest"))?;
    assert_fails(restore(&world, "victim"), &["damaged", "manifest of \"other\""]);
    Ok(())
}

#[test]
fn s11_each_spoilt_object_in_an_archive_is_named() -> Result<()> {
    let (source, world) = (World::new()?, World::new()?);
    let archive = source.export(&sample(&source, "sound", 1)?)?;
    let objects = entries(&archive)?;
    for (index, (name, _)) in objects.iter().enumerate() {
        for bytes in spoilt(&objects, index) {
            let mut objects = objects.clone();
            objects[index].1 = bytes;
            assert_fails(world.import("copy", &tar(&objects)?[..]), &["damaged", name]);
        }
        let mut fewer = objects.clone();
        fewer.remove(index);
        assert_fails(world.import("copy", &tar(&fewer)?[..]), &["damaged", name]);
    }
    for length in (0..archive.len()).step_by(256).chain([archive.len() - 1]) {
        assert_fails(world.import("copy", &archive[..length]), &["damaged"]);
    }
    assert!(world.is_empty()?);
    world.import("copy", &tar(&objects)?[..])?;
    restore(&world, "copy")
}

#[test]
fn s11_no_damaged_byte_is_read_and_no_later_snapshot_shares_it() -> Result<()> {
    let (world, memory) = (World::new()?, noise(1, 2 * PAGE));
    let first = world.save("first", &memory, None)?;
    let chunk = &world.pool()?[0];
    let mut bytes = fs::read(chunk)?;
    bytes[PAGE] ^= 1;
    fs::write(chunk, bytes)?;
    let mut buffer = [0; PAGE];
    assert_fails(read_at(&mut Reader::open(first.pin()?)?, "memory", &mut buffer, 0), &["damaged", "first"]);
    assert_eq!(buffer, [0; PAGE]);
    assert_fails(first.verify(), &["damaged", "first"]);

    let like = Like { part: first.part("memory").unwrap(), unchanged: &[0..memory.len() as u64] };
    assert_eq!(unpack(&world.save("second", &memory, Some(like))?, "memory")?, memory);
    // The sound copy stays in the pool when the damaged one is found again.
    assert_fails(unpack(&first, "memory"), &["damaged"]);
    world.store.remove(TEAM, "first")?;
    world.assert_tidy()
}

#[test]
fn an_import_does_not_trust_the_pool() -> Result<()> {
    let (world, memory) = (World::new()?, noise(1, PAGE));
    let archive = world.export(&world.save("first", &memory, None)?)?;
    assert_eq!(world.import("shared", &archive[..])?.added_bytes() as usize, PAGE);
    fs::write(&world.pool()?[0], b"rot")?;
    assert_eq!(unpack(&world.import("fresh", &archive[..])?, "memory")?, memory);
    assert_eq!(unpack(&world.save("later", &memory, None)?, "memory")?, memory);
    Ok(())
}
