//! The host's limit on a pod's memory.
//!
//! The size of the guest's RAM enforces the pod's own limit. This one only bounds the monitor, and has to leave room
//! for all of that RAM and for whatever clones pin.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::cgroup::{self, read_number as read};

/// The monitor's and the file server's own memory, beside the page tables that grow with the guest.
const MONITOR_BYTES: u64 = 64 << 20;
const RAM_PER_PAGE_TABLE_BYTE: u64 = 128;
const PAGE: u64 = 4096;
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct MemoryLimit {
    cgroup: PathBuf,
    slice: Option<String>,
    state: Mutex<State>,
}

struct State {
    /// Without what clones may pin.
    base: u64,
    bytes: u64,
    /// systemd writes the limit that it knows whenever a sibling of the slice comes or goes.
    lifted_in_systemd: bool,
}

impl MemoryLimit {
    /// Makes room for a VM. Gives nothing if the leaf's parent has no limit, or is not the pod's alone.
    pub fn fit(leaf: &Path, pod_uid: &str, ram: u64) -> Result<Option<Self>> {
        let Some(cgroup) = cgroup::of_pod(leaf, pod_uid) else { return Ok(None) };
        let Ok(limit) = read(cgroup, "memory.max") else { return Ok(None) };
        let base = limit.max(room_for(ram));
        let state = Mutex::new(State { base, bytes: base, lifted_in_systemd: false });
        let limit = Self { cgroup: cgroup.into(), slice: cgroup::slice(leaf).map(String::from), state };
        limit.write(base)?;
        Ok(Some(limit))
    }

    pub async fn make_room(&self, ram: u64) -> Result<()> {
        let mut state = self.state.lock().await;
        let more = room_for(ram).saturating_sub(state.base);
        (state.base, state.bytes) = (state.base + more, state.bytes + more);
        if more > 0 { self.write(state.bytes) } else { Ok(()) }
    }

    /// Clones may pin all that the pod is charged for now, while it writes a new copy of every page.
    pub async fn allow_for_freeze(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        self.restore(&mut state).await?;
        state.bytes = state.base + read(&self.cgroup, "memory.current")?;
        self.write(state.bytes)
    }

    /// Undoes what systemd writes, and the kubelet when the pod is resized.
    pub async fn keep(&self) -> Infallible {
        loop {
            let restored = self.restore(&mut *self.state.lock().await).await;
            if let Err(error) = restored {
                log::warn!("{error:#}");
                sleep(RETRY_AFTER).await;
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    async fn restore(&self, state: &mut State) -> Result<()> {
        let found = read(&self.cgroup, "memory.max").unwrap_or(u64::MAX);
        if found != state.bytes {
            self.write(state.bytes)?;
        }
        state.lifted_in_systemd &= found == state.bytes || found == u64::MAX;
        if let Some(slice) = self.slice.as_ref().filter(|_| !state.lifted_in_systemd) {
            lift(slice).await.with_context(|| format!("cannot lift systemd's memory limit on {slice}"))?;
            state.lifted_in_systemd = true;
        }
        Ok(())
    }

    fn write(&self, bytes: u64) -> Result<()> {
        let file = self.cgroup.join("memory.max");
        fs::write(&file, bytes.to_string()).with_context(|| format!("cannot raise {}", file.display()))
    }
}

/// Once, so that no freeze has to wait for systemd. What systemd writes from then on kills nothing.
async fn lift(slice: &str) -> Result<()> {
    let arguments = ["set-property", "--runtime", "--", slice, "MemoryMax=infinity"];
    let output = Command::new("systemctl").args(arguments).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn room_for(ram: u64) -> u64 {
    (ram + MONITOR_BYTES + ram / RAM_PER_PAGE_TABLE_BYTE).next_multiple_of(PAGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_limit_grows_by_what_clones_may_pin_and_is_put_back() {
        let root = tempfile::tempdir().unwrap();
        let pod = root.path().join("kubepods-poda_b");
        let fit = |uid| MemoryLimit::fit(&pod.join("tiffin-1f"), uid, 128 << 20).unwrap();
        fs::create_dir(&pod).unwrap();
        fs::write(pod.join("memory.max"), "max\n").unwrap();
        assert!(fit("a-b").is_none());

        fs::write(pod.join("memory.max"), "1000\n").unwrap();
        assert!(fit("other").is_none());
        let limit = fit("a-b").unwrap();
        assert_eq!(read(&pod, "memory.max").unwrap(), 193 << 20);

        fs::write(pod.join("memory.current"), "4096\n").unwrap();
        limit.allow_for_freeze().await.unwrap();
        assert_eq!(read(&pod, "memory.max").unwrap(), (193 << 20) + 4096);

        for foreign in ["max\n", "1000\n"] {
            fs::write(pod.join("memory.max"), foreign).unwrap();
            limit.restore(&mut *limit.state.lock().await).await.unwrap();
            assert_eq!(read(&pod, "memory.max").unwrap(), (193 << 20) + 4096);
        }

        limit.make_room(256 << 20).await.unwrap();
        assert_eq!(read(&pod, "memory.max").unwrap(), (322 << 20) + 4096);
    }
}
