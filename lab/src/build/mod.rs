//! Everything that the lab builds and caches, other than tiffin's own crates.

pub mod agent_sandbox;
pub mod critest;
pub mod debian;
mod disk;
pub mod guest;
mod images;
pub mod tools;
pub mod workbench;

use std::path::PathBuf;
use std::thread;

use anyhow::Result;

use crate::process::join;

/// The cached directories that a cluster starts from.
pub struct Parts {
    /// etcd, CoreDNS and the Kubernetes programs.
    pub kubernetes: PathBuf,
    /// The Debian tree that a node's disk was made from.
    pub system: PathBuf,
    /// A node's `disk`, `vmlinuz` and `initrd.img`.
    pub node: PathBuf,
    /// A Debian tree with the image registry.
    pub registry: PathBuf,
    /// A Python environment.
    pub python: PathBuf,
    pub agent_sandbox: Option<PathBuf>,
}

/// Builds what is missing, side by side so that downloads overlap compiles.
pub fn parts() -> Result<Parts> {
    thread::scope(|scope| {
        let kubernetes = scope.spawn(tools::kubernetes);
        let containerd = scope.spawn(tools::containerd);
        let policies = scope.spawn(tools::network_policies);
        let registry = scope.spawn(debian::registry);
        let python = scope.spawn(tools::python);
        let agent_sandbox = scope.spawn(agent_sandbox::release);
        let system = debian::node()?;
        let images = images::archives(&system)?;
        let (kubernetes, agent_sandbox) = (join(kubernetes)?, join(agent_sandbox));
        let upstream = agent_sandbox.as_ref().map(|release| agent_sandbox::archives(release, &images)).transpose()?;
        let images = Vec::from_iter([images].into_iter().chain(upstream));
        let node = disk::node(&system, &kubernetes, &[join(containerd)?, join(policies)?], &images)?;
        Ok(Parts { kubernetes, system, node, registry: join(registry)?, python: join(python)?, agent_sandbox })
    })
}
