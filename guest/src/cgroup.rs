//! Control groups, version 2: one for the pod, and in it one for each container.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;
use tiffin_proto::guest::oci::LinuxResources;

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: &str = "+cpu +memory +pids";
/// Only a process that is stuck in the kernel takes this long to stop or to die.
const PATIENCE: Duration = Duration::from_secs(10);
/// The kernel holds back a notice that closely follows another.
const RECHECK_MILLIS: u8 = 2;
const MAX_FILE_BYTES: u64 = 16 << 10;

/// Removed when dropped, if it is empty.
pub struct Cgroup {
    path: PathBuf,
    directory: File,
    /// Kept open, since they are used while the workload stands still.
    freeze: File,
    events: File,
    frozen: bool,
    /// What has been written, by file.
    limits: BTreeMap<String, String>,
}

impl Cgroup {
    pub fn for_pod() -> Result<Self> {
        fs::write(Path::new(ROOT).join("cgroup.subtree_control"), CONTROLLERS)?;
        let pod = Self::create("pod")?;
        pod.write("cgroup.subtree_control", CONTROLLERS)?;
        Ok(pod)
    }

    pub fn child(&self, name: &str) -> Result<Self> {
        Self::create(self.path.join(name))
    }

    /// A relative path starts at the root cgroup.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = Path::new(ROOT).join(path);
        fs::create_dir(&path).with_context(|| format!("cannot make the cgroup {}", path.display()))?;
        Ok(Self {
            directory: File::open(&path)?,
            freeze: File::options().write(true).open(path.join("cgroup.freeze"))?,
            events: File::open(path.join("cgroup.events"))?,
            frozen: false,
            limits: BTreeMap::new(),
            path,
        })
    }

    /// Moves the calling process into a part of this cgroup, since one with processes cannot hand on its controllers.
    pub fn make_divisible(&self) -> Result<()> {
        fs::create_dir(self.path.join("main")).context("cannot divide the cgroup")?;
        self.write("main/cgroup.procs", "0")?;
        self.write("cgroup.subtree_control", CONTROLLERS)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    pub fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        if frozen != self.frozen {
            self.freeze.write_at(if frozen { b"1" } else { b"0" }, 0)?;
            self.frozen = frozen;
        }
        Ok(())
    }

    /// Waits for this line in `cgroup.events`.
    pub fn wait_for(&self, event: &str) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut events = [0; 64];
            let length = self.events.read_at(&mut events, 0)?;
            if events[..length].split(|&byte| byte == b'\n').any(|line| line == event.as_bytes()) {
                return Ok(());
            }
            ensure!(start.elapsed() < PATIENCE, "a process has been stuck in the kernel for {PATIENCE:?}");
            poll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLPRI)], RECHECK_MILLIS)?;
        }
    }

    pub fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", "1")
    }

    pub fn empty(&self) -> Result<()> {
        self.kill()?;
        self.wait_for("populated 0")
    }

    pub fn pids(&self) -> Result<Vec<Pid>> {
        let pids = fs::read_to_string(self.path.join("cgroup.procs"))?;
        pids.lines().map(|pid| Ok(Pid::from_raw(pid.parse()?))).collect()
    }

    /// Leaves as it is what `resources` does not name.
    pub fn limit(&mut self, resources: &LinuxResources) -> Result<()> {
        for (file, value) in limits(resources) {
            if self.limits.get(&file) != Some(&value) {
                self.write(&file, &value)?;
                self.limits.insert(file, value);
            }
        }
        Ok(())
    }

    /// Lifts the limits that `resources` does not name.
    pub fn replace_limits(&mut self, resources: &LinuxResources) -> Result<()> {
        let wanted = limits(resources);
        for file in ["cpu.max", "memory.max", "memory.high", "pids.max"] {
            if !wanted.contains_key(file) && self.limits.remove(file).is_some() {
                self.write(file, "max")?;
            }
        }
        self.limit(resources)
    }

    /// Makes the kernel evict, and then kill, until no more than `bytes` are in use.
    pub fn squeeze(&self, bytes: u64) -> Result<()> {
        self.write("memory.max", &bytes.to_string())?;
        self.write("memory.max", self.limits.get("memory.max").map_or("max", String::as_str))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.read("memory.events").is_some_and(|events| !events.lines().any(|line| line == "oom_kill 0"))
    }

    pub fn read_all(&self, files: Vec<String>) -> BTreeMap<String, String> {
        files.into_iter().filter_map(|file| self.read(&file).map(|contents| (file, contents))).collect()
    }

    pub fn open(&self, file: &str) -> io::Result<File> {
        File::open(self.path.join(file))
    }

    pub fn read(&self, file: &str) -> Option<String> {
        let mut contents = String::new();
        self.open(file).ok()?.take(MAX_FILE_BYTES).read_to_string(&mut contents).ok()?;
        Some(contents)
    }

    fn write(&self, file: &str, value: &str) -> Result<()> {
        fs::write(self.path.join(file), value).with_context(|| format!("cannot set {file} to {value:?}"))
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove_tree(&self.path);
    }
}

/// A privileged container may have made cgroups of its own.
fn remove_tree(path: &Path) {
    if fs::remove_dir(path).is_err() {
        let children = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        children.filter(|child| child.is_dir()).for_each(|child| remove_tree(&child));
        let _ = fs::remove_dir(path);
    }
}

/// The files and values for `resources`. The guest has no swap, and the host's processor numbers mean nothing in it.
fn limits(resources: &LinuxResources) -> BTreeMap<String, String> {
    let or_max = |limit: i64| if limit > 0 { limit.to_string() } else { "max".into() };
    let (cpu, memory) = (resources.cpu().clone().unwrap_or_default(), resources.memory().unwrap_or_default());
    let period = cpu.period().filter(|&period| period > 0).unwrap_or(100_000);
    let named = [
        ("cpu.max", cpu.quota().map(|quota| format!("{} {period}", or_max(quota)))),
        ("cpu.weight", cpu.shares().filter(|&shares| shares > 0).map(|shares| weight(shares).to_string())),
        ("memory.max", memory.limit().map(or_max)),
        ("pids.max", resources.pids().map(|pids| or_max(pids.limit()))),
    ];
    let unified = resources.unified().clone().into_iter().flatten().filter(|(file, _)| !file.contains(".swap."));
    named.into_iter().filter_map(|(file, value)| Some((file.into(), value?))).chain(unified).collect()
}

/// Keeps the ratios between containers, with one processor's shares at the default weight.
fn weight(shares: u64) -> u64 {
    (shares.saturating_mul(100) / 1024).clamp(1, 10_000)
}

#[cfg(test)]
mod tests {
    use tiffin_proto::guest::oci::{LinuxCpuBuilder, LinuxMemoryBuilder, LinuxResourcesBuilder};

    use super::*;

    #[test]
    fn a_pods_resources_become_cgroup_files() {
        let unified = [("memory.oom.group", "1"), ("memory.swap.max", "0")].map(|(k, v)| (k.into(), v.into()));
        let resources = LinuxResourcesBuilder::default()
            .cpu(LinuxCpuBuilder::default().quota(-1).shares(2u64).cpus("7").build().unwrap())
            .memory(LinuxMemoryBuilder::default().limit(1 << 27).swap(1 << 27).build().unwrap())
            .unified(std::collections::HashMap::from(unified))
            .build()
            .unwrap();
        let files: Vec<_> = limits(&resources).into_iter().map(|(file, value)| format!("{file}={value}")).collect();
        assert_eq!(files, ["cpu.max=max 100000", "cpu.weight=1", "memory.max=134217728", "memory.oom.group=1"]);
    }
}
