//! Takes a running pod back to a snapshot. To containerd, its containers never stop.
//!
//! The new VM wakes beside the old one, with its containers held. Whatever fails until then leaves the pod as it was.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use tiffin_proto::builtin::SnapshotRef;
use tiffin_proto::node::{Request, Terms};
use tiffin_proto::shim::{Bequest, Record};
use tiffin_vm::Frozen;

use crate::pod::Pod;
use crate::process::{KILLED, State};
use crate::task::Task;
use crate::{inheritance, node, resize};

pub async fn reset(pod: Arc<Pod>, snapshot: SnapshotRef) -> Result<()> {
    let (id, failure) = (pod.sandbox.pod.clone(), format!("cannot reset to snapshot {:?}", snapshot.name));
    let (bequest, terms) = node::call(Request::Open { pod: id.clone(), snapshot: snapshot.clone() }).await?;
    let size = swap(&pod, bequest, terms).await.context(failure)?;
    // The pod has been reset, whether or not the daemon hears of it.
    if let Err(error) = node::call::<()>(Request::WasReset { pod: id, snapshot, size }).await {
        log::warn!("cannot record a reset: {error:#}");
    }
    Ok(())
}

async fn swap(pod: &Arc<Pod>, bequest: Bequest, terms: Terms) -> Result<tiffin_vm::Size> {
    let Bequest { machine, inheritance, files } = bequest;
    inheritance::check_stored(&inheritance, &terms)?;
    let frozen = Frozen::receive(machine, Some(&pod.site.cgroup)).await?;
    let _alone = pod.gate.write().await;
    let machine = pod.site.wake(&pod.sandbox, frozen, &inheritance.strays, files).await?;
    let size = resize::grow_vm(pod, &machine.vm, terms.size).await?;
    pod.apply_oom_score(&machine.vm)?;

    let running = let_go(pod, inheritance.containers)?;
    drop(pod.replace(machine).kill());
    let revivals = running.iter().filter_map(|task| Some(task.container.as_ref()?.revive(pod, &task.first)));
    if let Err(error) = try_join_all(revivals).await {
        let message = format!("{error:#}");
        pod.abandon(error).await;
        bail!("{message}; the pod's VM has ended");
    }
    Ok(size)
}

/// Takes the containers from the old VM, and gives those that go on in the new one. Ephemeral ones end.
fn let_go(pod: &Pod, records: Vec<Record>) -> Result<Vec<Arc<Task>>> {
    ensure!(!pod.is_stopping(), "the pod is stopping");
    let tasks = Vec::from_iter(pod.tasks().values().cloned());
    let containers = || tasks.iter().filter_map(|task| Some((task, &task.container.as_ref()?.name)));
    if let Some((_, name)) =
        containers().find(|(task, _)| matches!(task.first.state(), State::Created | State::Starting))
    {
        bail!("its container {name:?} is starting");
    }
    let is_alive = |task: &Task, name| task.first.state() == State::Running && pod.roster().is_running(name);
    let alive = Vec::from_iter(containers().filter(|(task, name)| is_alive(task, name)));
    pod.roster().reset(records)?;
    let (running, ephemeral): (Vec<_>, Vec<_>) = alive.into_iter().partition(|(_, name)| pod.roster().is_running(name));
    ephemeral.iter().for_each(|(task, _)| task.first.exit(KILLED));
    running.iter().for_each(|(task, _)| task.first.detach());
    Ok(running.into_iter().map(|(task, _)| task.clone()).collect())
}
