//! One run of each trial, for any monitor.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tiffin_bare::sh;

use super::memory::{self, Usage};
use super::monitor::{Monitor, Role, Vm, succeed};
use super::stall;
use super::workload::Source;
use crate::job::{IDLE, Sample, Trial};

pub async fn run(monitor: &impl Monitor, trial: Trial) -> Result<Vec<Sample>> {
    Ok(match trial {
        Trial::Pause { mib, forks } => vec![pause(monitor, mib, forks).await?],
        Trial::Fork { mib, clones } => vec![fork(monitor, mib, clones).await?],
        Trial::Density { clones } => density(monitor, clones).await?,
        Trial::Start { vms } => vec![start(monitor, vms).await?],
    })
}

async fn pause(monitor: &impl Monitor, mib: usize, forks: usize) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, 0).await?;
    // The newest state is kept, so that each rewrite meets shared pages.
    let mut _earlier = None;
    for _ in 1..forks {
        _earlier = Some(monitor.freeze(&mut source.vm).await?);
        source.reconnect().await?;
        source.dirty().await?;
    }
    let sample = stall::measure(monitor, &mut source).await?.note("fork number", forks as f64);
    source.vm.end().await;
    Ok(sample)
}

async fn fork(monitor: &impl Monitor, mib: usize, count: usize) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, count).await?;
    let began = Instant::now();
    let (frozen, _) = monitor.freeze(&mut source.vm).await?;
    let freeze = began.elapsed();
    let clones = monitor.thaw(frozen, count).await?;
    let sample = with_counts(Sample::time(began.elapsed()).note_time("freeze", freeze), &clones[0]);
    end(clones.into_iter().chain([source.vm])).await;
    Ok(sample)
}

async fn density(monitor: &impl Monitor, count: usize) -> Result<Vec<Sample>> {
    monitor.prepare_starts(1).await?;
    let (mut source, _main) = monitor.start(&IDLE, Role::Source).await?;
    sh(source.agent(), "sync").await?;
    monitor.prepare_forks(&mut source, count).await?;
    let _main = source.reconnect().await?;
    let (frozen, _) = monitor.freeze(&mut source).await?;

    let before = Usage::read()?;
    let clones = monitor.thaw(frozen, count).await?;
    let processes = Vec::from_iter(clones.iter().map(|clone| vec![clone.pid()]));
    let samples = memory::footprints(before, &processes).await?;
    end(clones.into_iter().chain([source])).await;
    Ok(samples)
}

async fn start(monitor: &impl Monitor, count: usize) -> Result<Sample> {
    monitor.prepare_starts(count).await?;
    let began = Instant::now();
    let vms = try_join_all((0..count).map(|_| async {
        let (vm, main) = monitor.start(&["true"], Role::Plain).await?;
        succeed(main.finish().await?).map(|()| vm)
    }))
    .await?;
    let sample = with_counts(Sample::time(began.elapsed()), &vms[0]);
    end(vms).await;
    Ok(sample)
}

/// Waits, so that their teardown is not part of the next run.
async fn end(vms: impl IntoIterator<Item = impl Vm>) {
    join_all(vms.into_iter().map(Vm::end)).await;
}

/// Adds what KVM has counted for this VM, where debugfs shows it.
fn with_counts(mut sample: Sample, vm: &impl Vm) -> Sample {
    let prefix = format!("{}-", vm.pid());
    let mut entries = fs::read_dir("/sys/kernel/debug/kvm").into_iter().flatten().flatten();
    let own = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    for (file, name) in [("exits", "exits of one VM"), ("pf_taken", "its nested page faults")] {
        let text = own.as_ref().and_then(|own| fs::read_to_string(own.path().join(file)).ok());
        if let Some(count) = text.and_then(|text| text.trim().parse().ok()) {
            sample = sample.note(name, count);
        }
    }
    sample
}
