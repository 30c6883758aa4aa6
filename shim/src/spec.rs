//! Reads containerd's runtime specs, and turns a container's into one for the guest.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType, Mount, Spec};

use crate::error::unsupported;

/// The VM stands in for these.
const DEFAULT_APPARMOR_PROFILES: [&str; 3] = ["", "unconfined", "cri-containerd.apparmor.d"];

pub fn load(bundle: &Path) -> Result<Spec> {
    let path = bundle.join("config.json");
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// One of the annotations that containerd's CRI plugin writes.
pub fn annotation<'a>(spec: &'a Spec, name: &str) -> Result<&'a str> {
    let key = format!("io.kubernetes.cri.{name}");
    let value = spec.annotations().as_ref().and_then(|annotations| annotations.get(&key));
    value.map(String::as_str).ok_or_else(|| unsupported(format!("tasks from outside the CRI: {key} is missing")))
}

pub fn namespace(spec: &Spec, kind: LinuxNamespaceType) -> Option<&LinuxNamespace> {
    spec.linux().as_ref()?.namespaces().as_ref()?.iter().find(|namespace| namespace.typ() == kind)
}

/// The task whose process namespace the container joins. containerd names it as `/proc/<pid>/ns/pid`.
pub fn joined_pid(spec: &Spec) -> Result<Option<u32>> {
    let namespace = namespace(spec, LinuxNamespaceType::Pid).ok_or_else(|| unsupported("hostPID"))?;
    let Some(path) = namespace.path().as_ref().filter(|path| !path.as_os_str().is_empty()) else {
        return Ok(None);
    };
    let pid = path.iter().nth(2).and_then(|pid| pid.to_str()?.parse().ok());
    pid.map(Some).with_context(|| format!("{} is not a task's process namespace", path.display()))
}

/// Leaves what the guest can carry out, and gives the bind mounts, whose sources are on the host.
pub fn take_binds(spec: &mut Spec) -> Vec<Mount> {
    let is_bind = |mount: &Mount| {
        mount.typ().as_deref() == Some("bind") || has_option(mount, "bind") || has_option(mount, "rbind")
    };
    let (binds, others) = spec.mounts_mut().take().unwrap_or_default().into_iter().partition(is_bind);
    spec.set_mounts(Some(others)).set_annotations(None);
    binds
}

pub fn has_option(mount: &Mount, name: &str) -> bool {
    mount.options().iter().flatten().any(|option| option == name)
}

/// Refuses what only the node's own kernel could give.
pub fn check(spec: &Spec) -> Result<()> {
    let linux = spec.linux().as_ref().context("the container is not for Linux")?;
    let mut huge_pages = linux.resources().iter().flat_map(|resources| resources.hugepage_limits().iter().flatten());
    if let Some(pages) = huge_pages.find(|pages| pages.limit() > 0) {
        return Err(unsupported(format!("huge pages ({})", pages.page_size())));
    }
    let profile = spec.process().as_ref().and_then(|process| process.apparmor_profile().as_deref());
    if let Some(profile) = profile.filter(|profile| !DEFAULT_APPARMOR_PROFILES.contains(profile)) {
        return Err(unsupported(format!("the node's AppArmor profile {profile:?}")));
    }
    let (process, resources) = (spec.process().as_ref(), linux.resources().as_ref());
    let cpu = resources.and_then(|resources| resources.cpu().as_ref());
    // No pod's spec sets these. A class, a base spec, a device's description or a plugin of the node can.
    let settings = [
        ("hooks", is_set(spec.hooks())),
        ("domainname", is_set(spec.domainname())),
        ("linux.intelRdt (an RDT class)", is_set(linux.intel_rdt())),
        ("linux.memoryPolicy", linux.memory_policy().is_some()),
        ("linux.netDevices", is_set(linux.net_devices())),
        ("linux.personality", linux.personality().is_some()),
        ("linux.sysctl of one container", is_set(linux.sysctl())),
        ("linux.timeOffsets", is_set(linux.time_offsets())),
        ("linux.uidMappings", is_set(linux.uid_mappings())),
        ("linux.resources.blockIO (a block I/O class)", resources.is_some_and(|it| is_set(it.block_io()))),
        ("linux.resources.cpu.realtimeRuntime", cpu.is_some_and(|cpu| is_set(&cpu.realtime_runtime()))),
        ("linux.resources.network", resources.is_some_and(|it| is_set(it.network()))),
        ("linux.resources.rdma", resources.is_some_and(|it| is_set(it.rdma()))),
        ("process.execCPUAffinity", process.is_some_and(|it| it.exec_cpu_affinity().is_some())),
        ("process.ioPriority", process.is_some_and(|it| it.io_priority().is_some())),
        ("process.scheduler", process.is_some_and(|it| it.scheduler().is_some())),
    ];
    match settings.into_iter().find(|&(_, is_set)| is_set) {
        Some((field, _)) => Err(unsupported(format!("{field} in the container's OCI spec"))),
        None => Ok(()),
    }
}

fn is_set<T: Default + PartialEq>(field: &Option<T>) -> bool {
    field.as_ref().is_some_and(|value| *value != T::default())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(linux: Value) -> Spec {
        serde_json::from_value(json!({"ociVersion": "1.2.0", "linux": linux})).unwrap()
    }

    #[test]
    fn the_joined_task_is_read_from_the_path() {
        let joined = |namespace| joined_pid(&spec(json!({"namespaces": [namespace]})));
        assert_eq!(joined(json!({"type": "pid"})).unwrap(), None);
        assert_eq!(joined(json!({"type": "pid", "path": "/proc/42/ns/pid"})).unwrap(), Some(42));
        assert!(joined(json!({"type": "pid", "path": "/run/other"})).is_err());
        assert!(joined(json!({"type": "ipc"})).unwrap_err().to_string().contains("hostPID"));
    }

    #[test]
    fn a_setting_for_the_nodes_kernel_is_refused_by_name() {
        check(&spec(json!({"sysctl": {}, "resources": {"blockIO": {}, "cpu": {"shares": 2}}}))).unwrap();
        for (linux, name) in [
            (json!({"intelRdt": {"closID": "gold"}}), "intelRdt"),
            (json!({"netDevices": {"eth1": {}}}), "netDevices"),
            (json!({"resources": {"blockIO": {"weight": 10}}}), "blockIO"),
        ] {
            assert!(check(&spec(linux)).unwrap_err().to_string().contains(name));
        }
    }

    #[test]
    fn huge_pages_are_refused_by_name() {
        let pages = |limit| spec(json!({"resources": {"hugepageLimits": [{"pageSize": "2MB", "limit": limit}]}}));
        check(&pages(0)).unwrap();
        assert!(check(&pages(1)).unwrap_err().to_string().contains("huge pages"));
    }
}
