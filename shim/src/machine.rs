//! A pod's VM with its file server, and how a frozen state becomes one. A reset replaces both.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use oci_spec::runtime::Spec;
use tiffin_egress::Link;
use tiffin_proto::Fd;
use tiffin_proto::guest::Identity;
use tiffin_proto::node::VolumeUse;
use tiffin_vm::{Cgroup, Frozen, Home, Vm};

use crate::deadline::{DEADLINE, in_time};
use crate::sandbox::Sandbox;
use crate::shares::Shares;
use crate::{cgroup, container};

#[derive(Clone)]
pub struct Machine {
    pub vm: Arc<Vm>,
    pub shares: Arc<Shares>,
}

impl Machine {
    /// Stops it at once, and waits until its writes to the node's volumes, if any, have landed.
    pub async fn end(self) {
        let exited = self.vm.kill();
        if self.shares.volumes().into_values().any(|is_writable| is_writable) {
            tokio::join!(exited, self.shares.drained());
        }
    }
}

/// What a pod gives each of its VMs.
pub struct Site {
    identity: Identity,
    sysctls: BTreeMap<String, String>,
    pub tap: Fd,
    pub console: File,
    pub cgroup: Cgroup,
    volumes: Vec<VolumeUse>,
}

impl Site {
    pub fn new(spec: &Spec, link: &Link, console: File, cgroup: Cgroup, volumes: Vec<VolumeUse>) -> Self {
        let identity =
            Identity { hostname: spec.hostname().clone().unwrap_or_default(), network: Some(link.network()) };
        let sysctls = spec.linux().iter().flat_map(|linux| linux.sysctl().clone()).flatten().collect();
        Self { identity, sysctls, tap: link.tap(), console, cgroup, volumes }
    }

    /// The guest is left with the pod's identity, sysctls and process limit, and without the `strays`.
    pub async fn wake(
        &self,
        sandbox: &Sandbox,
        frozen: Frozen,
        tap: Option<Fd>,
        strays: &[String],
        files: Option<Fd>,
    ) -> Result<Machine> {
        let (identity, cgroup) = (self.identity.clone(), Some(self.cgroup.clone()));
        let home = Home { identity, tap, console: self.console.try_clone()?, cgroup };
        let vm = frozen.thaw(home).await.context("the VM did not start")?;
        // First, since a container cannot end while it waits for a file.
        let shares = Shares::new(vm.file_requests(), &sandbox.leaf, self.volumes.clone(), files).await?;

        let own_cgroup = cgroup::of_pod(&sandbox.leaf, &sandbox.pod.uid);
        let processes = own_cgroup.and_then(|cgroup| cgroup::read_number(cgroup, "pids.max").ok());
        let (agent, removed) = (vm.agent(), strays.iter().map(|name| container::remove(&vm, name, DEADLINE)));
        let (sysctls, limit) = (agent.set_sysctls(self.sysctls.clone()), agent.limit_processes(processes));
        in_time(async { tokio::try_join!(biased; sysctls, limit, try_join_all(removed)) }).await?;
        Ok(Machine { vm: Arc::new(vm), shares: Arc::new(shares) })
    }
}
