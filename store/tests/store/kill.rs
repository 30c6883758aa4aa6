//! A writer that is killed at any moment.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use fastrand::Rng;
use tiffin_store::{Like, Store};

use crate::world::*;

/// Set for the copy of this test that writes.
const ROOT: &str = "TIFFIN_KILLED_WRITER_ROOT";

/// One chunk that every generation shares, and one of its own.
fn memory(generation: u64) -> Vec<u8> {
    [noise(0, MIB), prose(generation, 16 * PAGE)].concat()
}

fn generations(store: &Store) -> Result<Vec<u64>> {
    store.list()?.iter().map(|(_, id)| Ok(id.parse()?)).collect()
}

fn write(store: &Store) -> Result<()> {
    let newest = generations(store)?.into_iter().max().unwrap_or(0);
    let mut last = store.get(TEAM, &newest.to_string())?;
    println!("\nwriting");
    for generation in newest + 1..newest + 10_000 {
        let like = last.as_ref().map(|last| Like { part: last.part("memory").unwrap(), unchanged: &[0..MIB as u64] });
        last = Some(save(store, TEAM, &generation.to_string(), &memory(generation), like)?);
        println!("stored {generation}");
        for old in generations(store)?.into_iter().filter(|old| old + 2 <= generation) {
            store.remove(TEAM, &old.to_string())?;
        }
    }
    Ok(())
}

#[test]
fn sigkill_leaves_each_snapshot_whole_or_absent() -> Result<()> {
    if let Some(root) = env::var_os(ROOT) {
        return write(&Store::open(root.as_ref(), AMPLE)?);
    }
    let (mut world, mut rng) = (World::new()?, Rng::with_seed(9));
    let mut interrupted = 0;
    for _ in 0..200 {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--exact", "--nocapture", "kill::sigkill_leaves_each_snapshot_whole_or_absent"]);
        let mut writer = command.env(ROOT, world.root.path()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map_while(Result::ok);
        lines.find(|line| line == "writing");
        thread::sleep(Duration::from_micros(rng.u64(..6000)));
        writer.kill()?;
        assert_eq!(writer.wait()?.signal(), Some(9));
        let promised = lines.filter_map(|line| line.strip_prefix("stored ")?.parse().ok()).last();
        interrupted += files(&world.root.path().join(TEAM).join("scratch")).map_or(0, |drafts| drafts.len());

        world.store = Store::open(world.root.path(), AMPLE)?;
        let stored = generations(&world.store)?;
        assert!(promised.is_none_or(|promised| stored.contains(&promised)), "{promised:?} is not among {stored:?}");
        for generation in stored {
            assert!(unpack(&world.get(&generation.to_string())?, "memory")? == memory(generation));
        }
        world.assert_tidy()?;
    }
    assert!(interrupted >= 10, "only {interrupted} kills met a write or a removal");
    Ok(())
}
