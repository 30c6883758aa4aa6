//! Random histories of one part, against a model that is a plain vector.

use std::ops::Range;
use std::sync::Mutex;
use std::{io, thread};

use anyhow::Result;
use fastrand::Rng;
use tiffin_store::{Contents, Like, Snapshot, Source};

use crate::world::*;

/// Notes which pages are read.
struct Watched<'a>(&'a [u8], Mutex<Vec<usize>>);

impl Source for Watched<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.lock().unwrap().extend(offset as usize / PAGE..(offset as usize + buffer.len()).div_ceil(PAGE));
        self.0.read_at(buffer, offset)
    }
}

fn ranges(pages: &[bool], bytes: usize) -> Vec<Range<u64>> {
    let chosen = (0..pages.len()).filter(|&page| pages[page]);
    chosen.map(|page| (page * PAGE) as u64..bytes.min((page + 1) * PAGE) as u64).collect()
}

/// Changes the memory, and gives the ranges that it did not touch, to the byte.
fn change(memory: &mut Vec<u8>, rng: &mut Rng) -> Vec<Range<u64>> {
    if memory.is_empty() || rng.u8(..8) == 0 {
        memory.resize(rng.usize(1..5 * MIB), 0);
    }
    let mut touched = Vec::new();
    for _ in 0..rng.usize(..8) {
        let (start, scale) = (rng.usize(..memory.len()), rng.usize(8..22));
        let range = start..memory.len().min(start + rng.usize(..1 << scale));
        match rng.u8(..4) {
            0 => memory[range.clone()].fill(0),
            1 => memory[range.clone()].fill(7),
            2 => memory[range.clone()].copy_from_slice(&prose(rng.u64(..), range.len())),
            _ => rng.fill(&mut memory[range.clone()]),
        }
        touched.push(range.start as u64..range.end as u64);
    }
    touched.sort_by_key(|range| range.start);
    let (mut unchanged, mut from) = (Vec::new(), 0);
    for range in touched {
        unchanged.push(from..range.start.max(from));
        from = from.max(range.end);
    }
    unchanged.push(from..memory.len() as u64);
    unchanged
}

fn live(world: &World, seed: u64, generations: usize) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let (mut memory, mut last) = (Vec::new(), None::<Snapshot>);
    let mut stored: Vec<(String, Vec<u8>)> = Vec::new();
    for generation in 0..generations {
        let (id, unchanged) = (format!("{seed}-{generation}"), change(&mut memory, &mut rng));
        let filled: Vec<bool> = memory.chunks(PAGE).map(|page| page != &[0; PAGE][..page.len()]).collect();
        let maybe: Vec<bool> = filled.iter().map(|&filled| filled || rng.u8(..4) == 0).collect();
        let source = Watched(&memory, Mutex::default());
        let like = last.as_ref().map(|last| Like { part: last.part("memory").unwrap(), unchanged: &unchanged });
        let mut draft = world.store.begin(TEAM, Default::default())?;
        let data = ranges(&maybe, memory.len());
        draft.add("memory", Contents { source: &source, bytes: memory.len() as u64, data: &data, like })?;
        assert!(source.1.into_inner()?.into_iter().all(|page| maybe[page]), "{id} read a hole");

        // Ancestors go at any moment, also while a draft holds their chunks.
        while !stored.is_empty() && (stored.len() > 3 || rng.bool()) {
            let (id, expected) = stored.swap_remove(rng.usize(..stored.len()));
            assert!(unpack(&world.get(&id)?, "memory")? == expected, "{id} has changed");
            world.store.remove(TEAM, &id)?;
        }
        world.store.collect()?;
        let snapshot = draft.commit(&id, description())?;
        let size: u64 = ranges(&filled, memory.len()).iter().map(|range| range.end - range.start).sum();
        assert_eq!(snapshot.size(), size, "{id}");
        stored.push((id.clone(), memory.clone()));
        if rng.u8(..8) == 0 {
            let copy = World::new()?;
            assert!(unpack(&copy.import("copy", &world.export(&snapshot)?[..])?, "memory")? == memory, "{id}");
        }
        if rng.u8(..8) == 0 {
            world.store.remove(TEAM, &stored.pop().unwrap().0)?;
        }
        last = Some(snapshot);
    }
    for (id, expected) in stored {
        assert!(unpack(&world.get(&id)?, "memory")? == expected, "{id} has changed");
        world.store.remove(TEAM, &id)?;
    }
    Ok(())
}

#[test]
fn every_generation_unpacks_to_its_own_bytes_while_others_write_and_collect() -> Result<()> {
    let world = &World::new()?;
    thread::scope(|scope| {
        let lives: Vec<_> = (0..4).map(|seed| scope.spawn(move || live(world, seed, 60))).collect();
        lives.into_iter().try_for_each(|life| life.join().unwrap())
    })?;
    assert!(world.is_empty()?);
    Ok(())
}

#[test]
fn s10_the_fiftieth_generation_outlives_its_ancestors_and_reads_a_bounded_amount() -> Result<()> {
    let (world, mut rng) = (World::new()?, Rng::with_seed(10));
    let mut memory = noise(0, 4 * MIB);
    let mut last = world.save("0", &memory, None)?;
    for generation in 1..=50 {
        // Each leaves a few live pages in many chunks, which is the worst case.
        let unchanged: Vec<bool> = (0..memory.len() / PAGE).map(|_| rng.u8(..5) > 0).collect();
        memory.chunks_mut(PAGE).zip(&unchanged).filter(|(_, same)| !**same).for_each(|(page, _)| rng.fill(page));
        let like = Like { part: last.part("memory").unwrap(), unchanged: &ranges(&unchanged, memory.len()) };
        let next = world.save(&generation.to_string(), &memory, Some(like))?;
        world.store.remove(TEAM, last.id())?;
        world.store.collect()?;
        world.assert_tidy()?;
        let read: u64 = world.pool()?.iter().map(|file| file.metadata().unwrap().len() - 8).sum();
        assert!(read <= 5 * next.size(), "generation {generation} takes {read} bytes");
        last = next;
    }
    assert!(unpack(&world.get("50")?, "memory")? == memory);
    Ok(())
}
