//! The host's cgroups, as far as monitors are placed in them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::Pid;

/// Frozen states and pagers wait here, where neither a pod's deletion nor a daemon's restart kills them.
const FROZEN: &str = "/sys/fs/cgroup/tiffin-frozen";

#[derive(Clone, Debug)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// It may exist already.
    pub fn create(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        std::fs::create_dir_all(&path).with_context(|| format!("cannot create the cgroup {}", path.display()))?;
        Ok(Self(path))
    }

    pub(crate) fn for_frozen_states() -> Result<Self> {
        Self::create(FROZEN)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Blocks for as long as an RCU grace period.
    pub fn adopt(&self, pid: Pid) -> Result<()> {
        std::fs::write(self.0.join("cgroup.procs"), pid.to_string())
            .with_context(|| format!("cannot move a process to the cgroup {}", self.0.display()))
    }
}
