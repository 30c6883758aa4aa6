//! What a clone has of its own before its first instruction runs.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use tiffin_bare::home;
use tiffin_e2e::short_or_long;

use crate::world::{SMALL, ask, idle, python};

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

#[tokio::test]
async fn s1_the_wall_clock_is_right_at_once_and_frozen_time_does_not_count_for_sleep() -> Result<()> {
    let source = python(SMALL, include_str!("programs/clocks.py")).await?;
    let frozen = source.vm.freeze().await?;
    let frozen_for = Duration::from_secs(short_or_long(8, 600));
    tokio::time::sleep(frozen_for).await;

    let before = now();
    let mut clone = source.thaw(frozen, home("late")?).await?;
    let first = clone.line().await?;
    let [wall, monotonic_step] = first.split(' ').map(|number| number.parse::<f64>().unwrap()).collect::<Vec<_>>()[..]
    else {
        panic!("{first}")
    };
    assert!(before - 1.0 < wall && wall < now() + 1.0, "the first instruction saw {wall}, after {before}");
    assert!(monotonic_step < frozen_for.as_secs_f64() * 0.6, "the monotonic clock jumped by {monotonic_step} s");
    Ok(())
}

#[tokio::test]
async fn a_correction_of_the_wall_clock_is_gradual() -> Result<()> {
    let mut sandbox = python(SMALL, include_str!("programs/slew.py")).await?;
    sandbox.vm.agent().slew_clock(-90_000).await?;
    let pending: i64 = ask(&mut sandbox).await?.parse()?;
    assert!((-90_000..-80_000).contains(&pending), "{pending} µs are still to go");
    Ok(())
}

#[tokio::test]
async fn s2_no_two_clones_draw_the_same_random_bytes() -> Result<()> {
    let mut source = python(SMALL, include_str!("programs/random_draws.py")).await?;
    let mut frozen = source.vm.freeze().await?;
    let (mut seen, clones) = (HashSet::new(), short_or_long(8, 32));
    for _ in 0..clones {
        let mut clone = source.thaw(frozen.copy().await?, home("twin")?).await?;
        let draws = clone.line().await?;
        assert!(draws.split(' ').all(|draw| seen.insert(draw.to_owned())), "a value came twice: {draws}");
    }
    assert_eq!(seen.len(), clones * 4);
    assert_eq!(ask(&mut source).await?, "never cloned");
    Ok(())
}

#[tokio::test]
async fn pods_from_one_template_share_no_identity() -> Result<()> {
    let describe = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum";
    let (one, other) = (idle(SMALL).await?.sh(describe).await?, idle(SMALL).await?.sh(describe).await?);
    assert_eq!(one.lines().zip(other.lines()).filter(|(one, other)| one != other).count(), 2, "{one}\n{other}");
    Ok(())
}
