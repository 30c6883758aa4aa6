//! What is stored once, what is kept apart, and the names and edges of the API.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use tiffin_store::{Contents, Like, Reader, Store};

use crate::world::*;

fn whole(source: &Vec<u8>) -> Contents<'_> {
    Contents { source, bytes: source.len() as u64, data: &[0..u64::MAX], like: None }
}

#[test]
fn scattered_changes_cost_their_own_size_and_nothing_else_is_read() -> Result<()> {
    let world = World::new()?;
    let mut memory = noise(1, 16 * MIB);
    memory[MIB..2 * MIB].fill(0);
    let first = world.save("first", &memory, None)?;

    let (mut source, mut unchanged) = (vec![0xee; memory.len()], Vec::new());
    for start in (0..memory.len()).step_by(16 * PAGE) {
        let page = noise(start as u64 + 2, PAGE);
        memory[start..][..PAGE].copy_from_slice(&page);
        source[start..][..PAGE].copy_from_slice(&page);
        unchanged.push((start + PAGE) as u64..(start + 16 * PAGE) as u64);
    }
    let second =
        world.save("second", &source, Some(Like { part: first.part("memory").unwrap(), unchanged: &unchanged }))?;
    assert!(unpack(&second, "memory")? == memory);
    assert!((MIB..MIB * 105 / 100).contains(&(second.added_bytes() as usize)), "{}", second.added_bytes());

    let again = world.get("second")?;
    assert_eq!((again.added_bytes(), again.digest()), (second.added_bytes(), second.digest()));
    assert_ne!(first.digest(), second.digest());
    world.assert_tidy()
}

#[test]
fn equal_data_is_stored_once_in_a_namespace_and_never_shared_beyond_it() -> Result<()> {
    let (world, memory) = (World::new()?, noise(1, MIB).repeat(3));
    let first = world.save("first", &memory, None)?;
    assert_eq!(first.added_bytes() as usize, MIB + 2 * PAGE);
    assert_eq!(world.save("second", &memory, None)?.added_bytes() as usize, PAGE);

    let like = Like { part: first.part("memory").unwrap(), unchanged: &[0..memory.len() as u64] };
    assert_eq!(save(&world.store, "other", "first", &memory, Some(like))?.added_bytes(), first.added_bytes());
    assert_eq!(world.pool()?[0].metadata()?.nlink(), 3);
    Ok(())
}

#[test]
fn drafts_that_write_the_same_chunk_end_up_sharing_it() -> Result<()> {
    let (world, memory) = (World::new()?, noise(1, MIB));
    let mut slow = world.store.begin(TEAM, Default::default())?;
    slow.add("memory", whole(&memory))?;
    world.save("quick", &memory, None)?;
    assert!(unpack(&slow.commit("slow", description())?, "memory")? == memory);
    world.assert_tidy()
}

#[test]
fn a_terabyte_of_holes_is_neither_read_nor_written() -> Result<()> {
    let (world, bytes) = (World::new()?, (1 << 40) - 5);
    let source = tempfile::tempfile_in(&world.root)?;
    source.write_all_at(b"end", bytes - 3)?;
    let mut draft = world.store.begin(TEAM, Default::default())?;
    draft.add("disk 1", Contents { source: &source, bytes, data: &[bytes - 3..bytes], like: None })?;
    draft.add("empty", whole(&Vec::new()))?;
    let snapshot = draft.commit("sparse", description())?;
    let mut end = [1; 5];
    read_at(&mut Reader::open(snapshot.pin()?)?, "disk 1", &mut end, bytes - 4)?;
    assert_eq!((&end, snapshot.size()), (b"\0end\0", PAGE as u64 - 5));
    assert_eq!(unpack(&snapshot, "empty")?, b"");
    Ok(())
}

#[test]
fn any_text_is_a_name_and_all_files_are_private() -> Result<()> {
    let world = World::new()?;
    fs::create_dir(world.root.path().join("lost+found"))?;
    let mut names = ["", ".", "..", "../../x", "a/b", "%", "%2F", "chunks", "na\u{ef}ve \n\0"];
    names.sort();
    for name in names {
        assert_eq!(save(&world.store, name, name, b"x", None)?.id(), name);
    }
    let store = Store::open(world.root.path(), AMPLE)?;
    assert_eq!(store.list()?, names.map(|name| (name.to_owned(), name.to_owned())));
    fs::remove_dir(world.root.path().join("lost+found"))?;

    let mut pending = vec![world.root.path().to_owned()];
    while let Some(path) = pending.pop() {
        assert_eq!(path.metadata()?.mode() & 0o077, 0, "{path:?}");
        pending.extend(files(&path).unwrap_or_default());
    }
    for name in names {
        assert_eq!(store.get(name, name)?.unwrap().description(), &description());
        store.remove(name, name)?;
        store.remove(name, name)?;
        assert!(store.get(name, name)?.is_none());
    }
    assert_fails(world.save(&"x".repeat(256), b"x", None), &["too long"]);
    assert!(world.is_empty()?);
    Ok(())
}

#[test]
fn a_draft_that_is_dropped_cancelled_or_misused_leaves_nothing() -> Result<()> {
    let (world, memory) = (World::new()?, noise(1, 2 * MIB));
    let cancelled = Arc::new(AtomicBool::new(false));
    let begin = || {
        let mut draft = world.store.begin(TEAM, cancelled.clone())?;
        draft.add("memory", whole(&memory)).map(|()| draft)
    };
    drop(begin()?);
    for (name, contents, cause) in [
        ("memory", whole(&memory), "already"),
        ("short", Contents { bytes: 3 * MIB as u64, ..whole(&memory) }, "reading its source"),
        ("long", Contents { bytes: (1 << 40) + 1, ..whole(&memory) }, "1 TiB"),
        ("unsorted", Contents { data: &[8192..12288, 0..4096], ..whole(&memory) }, "out of order"),
    ] {
        let mut draft = begin()?;
        assert_fails(draft.add(name, contents), &[name, cause]);
        assert_fails(draft.commit("spoilt", description()), &["lacks a part"]);
    }
    let draft = begin()?;
    cancelled.store(true, Relaxed);
    assert_fails(draft.commit("late", description()), &["cancelled"]);
    assert_fails(begin(), &["cancelled"]);
    assert!(world.is_empty()?);

    let snapshot = world.save("taken", b"first", None)?;
    assert_fails(world.save("taken", b"second", None), &["exists already"]);
    assert_fails(world.store.export(&snapshot, Vec::new(), cancelled.clone()), &["cancelled"]);
    assert_fails(world.store.import(TEAM, &world.export(&snapshot)?[..], cancelled), &["cancelled"]);
    assert_eq!(unpack(&snapshot, "memory")?, b"first");
    world.assert_tidy()?;
    world.store.remove(TEAM, "taken")?;
    assert_fails(unpack(&snapshot, "memory"), &["has been removed"]);
    Ok(())
}

#[test]
fn a_pinned_snapshot_is_read_at_any_place_after_its_removal() -> Result<()> {
    let (world, mut memory, mut rng) = (World::new()?, noise(1, 70 * MIB + 5), fastrand::Rng::with_seed(1));
    for _ in 0..500 {
        memory[rng.usize(..69 * MIB)..][..rng.usize(..20 * PAGE)].fill(0);
    }
    let snapshot = world.save("pinned", &memory, None)?;
    let mut reader = Reader::open(snapshot.pin()?)?;
    world.store.remove(TEAM, "pinned")?;
    assert_fails(snapshot.pin(), &["has been removed"]);
    assert_eq!(Store::open(world.root.path(), AMPLE)?.list()?, []);
    for _ in 0..500 {
        let (offset, mut bytes) = (rng.usize(..69 * MIB), vec![1; rng.usize(..MIB)]);
        read_at(&mut reader, "memory", &mut bytes, offset as u64)?;
        assert!(bytes == memory[offset..][..bytes.len()], "at {offset}");
    }
    drop(reader);
    snapshot.unpinned()?;
    assert!(world.is_empty()?);
    Ok(())
}
