//! The trials with a stored snapshot.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};

use super::monitor::{Monitor, Vm, run_true};
use super::trials::{end, with_counts};
use super::workload::Source;
use crate::job::{Kept, STORED, Sample};

pub async fn second(monitor: &impl Monitor, mib: usize, changed: usize) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, 0).await?;
    let first = save(monitor, &mut source, Kept::State).await?;
    source.dirty(changed).await?;

    let began = Instant::now();
    let (_second, stored) = monitor.save(&mut source.vm, Some(first)).await?;
    let durable = began.elapsed();
    source.reconnect().await?;
    run_true(source.vm.agent()).await?;
    let sample = Sample::time(began.elapsed()).note_time("until durable", durable);
    source.vm.end().await;
    Ok(stored.into_iter().fold(sample, |sample, bytes| sample.note(STORED, bytes as f64 / f64::from(1 << 20))))
}

pub async fn reset(monitor: &impl Monitor, mib: usize, from: Kept) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, 1).await?;
    let mut saved = save(monitor, &mut source, from).await?;
    source.dirty(mib).await?;
    let (sample, vm) = time(monitor.restore(&mut saved, Some(&mut source.vm))).await?;
    end([vm, source.vm]).await;
    Ok(sample)
}

pub async fn restore(monitor: &impl Monitor, mib: usize) -> Result<Sample> {
    let mut source = Source::start(monitor, mib, 1).await?;
    let mut saved = save(monitor, &mut source, Kept::Chunks).await?;
    fs::write("/proc/sys/vm/drop_caches", "3").context("cannot drop the page cache")?;
    // A node that runs VMs has its programs in memory.
    for process in [source.vm.pid(), std::process::id()] {
        fs::read(format!("/proc/{process}/exe"))?;
    }
    fs::read(tiffin_bare::install().pager)?;
    let (sample, vm) = time(monitor.restore(&mut saved, None)).await?;
    end([vm, source.vm]).await;
    Ok(sample)
}

/// Leaves the disk nothing to write.
async fn save<M: Monitor>(monitor: &M, source: &mut Source<M::Vm>, kept: Kept) -> Result<M::Saved> {
    let (mut saved, _) = monitor.save(&mut source.vm, None).await?;
    monitor.prepare_restore(&mut saved, kept).await?;
    source.reconnect().await?;
    nix::unistd::sync();
    Ok(saved)
}

async fn time<V: Vm>(restore: impl Future<Output = Result<V>>) -> Result<(Sample, V)> {
    let began = Instant::now();
    let vm = restore.await?;
    Ok((with_counts(Sample::time(began.elapsed()), &vm), vm))
}
