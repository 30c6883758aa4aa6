//! One run of each trial, for any monitor.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tiffin_bare::{BUSYBOX, PYTHON, sh};

use super::memory::{self, Usage};
use super::monitor::{Monitor, Role, Vm, succeed};
use super::workload::Source;
use super::{snapshots, stall, tasks};
use crate::job::{IDLE, Sample, Task, Trial};

pub fn image(trial: Trial) -> &'static str {
    if matches!(trial, Trial::Work(_)) { PYTHON } else { BUSYBOX }
}

/// Any other trial spares a peer's snapshots the disk.
pub fn needs_disk(trial: Trial) -> bool {
    matches!(trial, Trial::Restore { .. } | Trial::Snapshot { .. })
}

pub async fn run(monitor: &impl Monitor, trial: Trial) -> Result<Vec<Sample>> {
    Ok(match trial {
        Trial::Pause { mib, forks } => vec![pause(monitor, mib, forks).await?],
        Trial::Fork { mib, clones } => vec![fork(monitor, mib, clones).await?],
        Trial::Density { clones } => density(monitor, clones).await?,
        Trial::Start { vms } => vec![start(monitor, vms).await?],
        Trial::Work(task) => work(monitor, task).await?.into(),
        Trial::Reset { mib, from } => vec![snapshots::reset(monitor, mib, from).await?],
        Trial::Restore { mib } => vec![snapshots::restore(monitor, mib).await?],
        Trial::Snapshot { mib, changed } => vec![snapshots::second(monitor, mib, changed).await?],
    })
}

async fn pause(monitor: &impl Monitor, mib: usize, forks: usize) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, 0).await?;
    // The newest state is kept, so that each rewrite meets shared pages.
    let mut _earlier = None;
    for _ in 1..forks {
        _earlier = Some(monitor.freeze(&mut source.vm).await?);
        source.reconnect().await?;
        source.dirty(mib).await?;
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
    let frozen = freeze_untimed(monitor, &mut source, count).await?;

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

/// The clone finds the caches that its source's run has filled.
async fn work(monitor: &impl Monitor, task: Task) -> Result<[Sample; 2]> {
    monitor.prepare_starts(1).await?;
    let (mut source, _main) = monitor.start(&IDLE, Role::Worker).await?;
    tasks::prepare(task, source.agent()).await?;
    let fresh = time_task(task, &source).await?;
    let frozen = freeze_untimed(monitor, &mut source, 1).await?;
    let clones = monitor.thaw(frozen, 1).await?;
    let forked = time_task(task, &clones[0]).await?;
    end(clones.into_iter().chain([source])).await;
    Ok([fresh, forked])
}

async fn time_task(task: Task, vm: &impl Vm) -> Result<Sample> {
    let before = counts(vm);
    let sample = tasks::time(task, vm.agent()).await?;
    let during = counts(vm).into_iter().zip(before).map(|((name, after), (_, before))| (name, after - before));
    Ok(with_notes(sample, during))
}

async fn freeze_untimed<M: Monitor>(monitor: &M, source: &mut M::Vm, clones: usize) -> Result<M::Frozen> {
    sh(source.agent(), "sync").await?;
    monitor.prepare_forks(source, clones).await?;
    let _main = source.reconnect().await?;
    Ok(monitor.freeze(source).await?.0)
}

/// Waits, so that their teardown is not part of the next run.
pub async fn end(vms: impl IntoIterator<Item = impl Vm>) {
    join_all(vms.into_iter().map(Vm::end)).await;
}

pub fn with_counts(sample: Sample, vm: &impl Vm) -> Sample {
    with_notes(sample, counts(vm))
}

fn with_notes<'a>(sample: Sample, notes: impl IntoIterator<Item = (&'a str, f64)>) -> Sample {
    notes.into_iter().fold(sample, |sample, (name, value)| sample.note(name, value))
}

/// What KVM has counted for this VM, where debugfs shows it.
fn counts(vm: &impl Vm) -> Vec<(&'static str, f64)> {
    let prefix = format!("{}-", vm.pid());
    let mut entries = fs::read_dir("/sys/kernel/debug/kvm").into_iter().flatten().flatten();
    let own = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    let read =
        |(file, name)| Some((name, fs::read_to_string(own.as_ref()?.path().join(file)).ok()?.trim().parse().ok()?));
    [("exits", "exits of one VM"), ("pf_taken", "its nested page faults")].into_iter().filter_map(read).collect()
}
