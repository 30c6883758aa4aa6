//! A VM follows its pod's resources upward. A lower limit is the guest's cgroups' to enforce.

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxResources, Spec};
use tiffin_proto::monitor::Size;
use tiffin_vm::Vm;

use crate::deadline::in_time;
use crate::node;
use crate::pod::Pod;
use crate::process::lock;

/// Makes room for a container whose limits have changed.
pub async fn follow(pod: &Pod, resources: &LinuxResources) -> Result<()> {
    let (millicpus, memory) = limits(resources);
    let size = node::resize(pod.sandbox.pod.clone(), millicpus, memory).await?;
    grow(pod, size).await.map(drop)
}

/// A resize may come as a restart with other limits.
pub async fn follow_restart(pod: &Pod, container: &str, spec: &Spec) -> Result<()> {
    let resources = spec.linux().as_ref().and_then(|linux| linux.resources().clone()).unwrap_or_default();
    let before = lock(&pod.started_limits).insert(container.into(), limits(&resources));
    if before.is_some_and(|before| before != limits(&resources)) { follow(pod, &resources).await } else { Ok(()) }
}

pub async fn grow(pod: &Pod, size: Size) -> Result<Size> {
    let _no_freeze = pod.gate.read().await;
    *lock(&pod.size) = size;
    grow_vm(pod, &pod.vm()).await
}

/// Gives the size that the VM then has.
pub async fn grow_vm(pod: &Pod, vm: &Vm) -> Result<Size> {
    let size = *lock(&pod.size);
    let grown = vm.grown(size).await;
    if let Some(limit) = &pod.memory_limit {
        limit.make_room(grown.memory).await?;
    }
    in_time(vm.grow(size)).await.context("the pod's VM cannot grow to its new resources").map(|()| grown)
}

/// Thousandths of a CPU, and bytes. Zero means none.
fn limits(resources: &LinuxResources) -> (u64, u64) {
    let positive = |limit: Option<i64>| limit.unwrap_or(0).max(0) as u64;
    let cpu = resources.cpu().clone().unwrap_or_default();
    let millicpus = positive(cpu.quota()).saturating_mul(1000).checked_div(cpu.period().unwrap_or(0));
    (millicpus.unwrap_or(0), positive(resources.memory().and_then(|memory| memory.limit())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_missing_or_negative_limit_is_none() {
        let limits = |json| limits(&serde_json::from_value(json).unwrap());
        assert_eq!(limits(json!({"memory": {"limit": 4096}, "cpu": {"quota": 150, "period": 100}})), (1500, 4096));
        assert_eq!(limits(json!({"memory": {"limit": -1}, "cpu": {"quota": -1, "period": 100}})), (0, 0));
        assert_eq!(limits(json!({"cpu": {"quota": 150}})), (0, 0));
    }
}
