//! Keeps the guest's wall clock with the node's. It runs on the raw counter, which no time daemon corrects.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_gettime};
use tiffin_vm::agent::Agent;

use crate::deadline::briefly;

const PERIOD: Duration = Duration::from_secs(240);
/// Not worth waking the guest for.
const TOLERATED_MICROS: u64 = 5_000;
/// Linux slews by 500 µs a second, so it has finished this much within a period.
const SLEWED_MICROS: u64 = 100_000;

pub async fn keep(agent: &Agent) -> Infallible {
    let mut followed = correction();
    loop {
        tokio::time::sleep(PERIOD).await;
        let now = correction();
        match follow(agent, now - followed).await {
            Ok(true) => followed = now,
            Ok(false) => {}
            Err(error) => log::warn!("cannot correct the guest's clock: {error:#}"),
        }
    }
}

/// The node's wall clock less its raw one, in microseconds.
fn correction() -> i64 {
    let read = |clock| clock_gettime(clock).map_or(0, |time| time.num_microseconds());
    read(ClockId::CLOCK_REALTIME) - read(ClockId::CLOCK_MONOTONIC_RAW)
}

/// Says whether it has told the guest.
async fn follow(agent: &Agent, drift: i64) -> Result<bool> {
    match drift.unsigned_abs() {
        ..TOLERATED_MICROS => return Ok(false),
        TOLERATED_MICROS..SLEWED_MICROS => briefly(agent.slew_clock(drift)).await?,
        _ => briefly(agent.set_clock()).await?,
    }
    Ok(true)
}
