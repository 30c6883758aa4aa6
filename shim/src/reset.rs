//! Takes a running pod back to a snapshot. To containerd, its containers never stop.
//!
//! The new VM wakes beside the old one, with its containers held and without the tap. Whatever fails until then leaves
//! the pod as it was.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use tiffin_proto::builtin::SnapshotRef;
use tiffin_proto::node::{Admission, Request};
use tiffin_proto::shim::{Inheritance, Record};
use tiffin_vm::Size;

use crate::deadline::{in_time, to_the_end};
use crate::machine::Machine;
use crate::pod::Pod;
use crate::process::{KILLED, State};
use crate::start::Start;
use crate::task::Task;
use crate::{node, resize};

/// Without a snapshot, to what the pod's annotations name.
pub async fn reset(pod: &Arc<Pod>, snapshot: Option<SnapshotRef>) -> Result<()> {
    let (_turn, id) = (pod.reset_turn.lock().await, pod.sandbox.pod.clone());
    let Admission { origin, terms, receipt } = node::call(Request::Open { pod: id.clone(), snapshot }).await?;
    let Start { frozen, inheritance, files } = Start::obtain(&id, origin, &terms, &pod.site.cgroup).await?;
    let Inheritance { containers, strays, .. } = inheritance.unwrap_or_default();
    let (machine, pod) = (pod.site.wake(&pod.sandbox, frozen, None, &strays, files).await?, pod.clone());
    // From here on it must not stop halfway, even if its caller goes.
    to_the_end(async move {
        let size = hand_over(&pod, machine, containers).await?;
        // The pod has been reset, whether or not the daemon hears of it.
        node::started(id, size, receipt).await.unwrap_or_else(|error| log::warn!("cannot record a reset: {error:#}"));
        Ok(())
    })
    .await
}

/// Gives the size of the new VM.
async fn hand_over(pod: &Arc<Pod>, machine: Machine, records: Vec<Record>) -> Result<Size> {
    let (_alone, vm) = (pod.gate.write().await, machine.vm.clone());
    let size = resize::grow_vm(pod, &vm).await?;
    pod.apply_oom_score(&vm)?;

    let _no_exec = pod.handover.write().await;
    let running = let_go(pod, records)?;
    let old = pod.replace(machine);
    let go_on = async {
        in_time(old.end().map(Ok)).await?;
        vm.plug(pod.site.tap.clone()).await?;
        try_join_all(running.iter().filter_map(|task| Some(task.container.as_ref()?.revive(pod, &task.first)))).await
    };
    if let Err(error) = go_on.await {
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
