//! A source's stall, as the gaps between the lines of its ticker show it on the host.

use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tiffin_proto::guest::Output;
use tiffin_vm::agent::Process;
use tokio::time::timeout;

use super::monitor::Monitor;
use super::workload::Source;
use crate::job::Sample;

/// How long the ticker is watched before the freeze, and after it.
const WINDOW: Duration = Duration::from_secs(1);

/// Freezes the source and thaws no clone, which would compete with it for the CPUs.
pub async fn measure<M: Monitor>(monitor: &M, source: &mut Source<M::Vm>) -> Result<Sample> {
    source.tick().await?;
    let mut before = Gaps::new();
    before.watch(&mut source.main).await?;

    let mut gaps = Gaps { longest: Duration::ZERO, ..before };
    let (_frozen, pause) = tokio::select! {
        frozen = monitor.freeze(&mut source.vm) => frozen?,
        never = gaps.record(&mut source.main) => match never {},
    };
    let resumed = Instant::now();
    let mut reconnecting = None;
    // The workload may well run while the host cannot hear it, so that time is not held against a peer.
    if source.reconnect().await? {
        gaps.tick(resumed);
        gaps.last = Instant::now();
        reconnecting = Some(gaps.last - resumed);
    }
    gaps.watch(&mut source.main).await?;

    let sample = Sample::time(gaps.longest)
        .note_time("pause to resume", pause)
        .note_time("longest gap with no fork", before.longest);
    Ok(reconnecting.into_iter().fold(sample, |it, time| it.note_time("uncounted reconnect", time)))
}

struct Gaps {
    last: Instant,
    longest: Duration,
}

impl Gaps {
    fn new() -> Self {
        Self { last: Instant::now(), longest: Duration::ZERO }
    }

    fn tick(&mut self, now: Instant) {
        self.longest = self.longest.max(now - self.last);
        self.last = now;
    }

    async fn record(&mut self, ticker: &mut Process) -> Infallible {
        while let Ok(Output::Stdout(_)) = ticker.next().await {
            self.tick(Instant::now());
        }
        pending().await
    }

    /// Ends with a tick, so that a stall at the end of the window counts in full.
    async fn watch(&mut self, ticker: &mut Process) -> Result<()> {
        let _ = timeout(WINDOW, self.record(ticker)).await;
        let output = ticker.next().await?;
        ensure!(matches!(output, Output::Stdout(_)), "the ticker has failed: {output:?}");
        self.tick(Instant::now());
        Ok(())
    }
}
