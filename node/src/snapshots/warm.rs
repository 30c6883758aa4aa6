//! The frozen state of each pod's last snapshot, kept for a while.
//!
//! The pod's next snapshot finds what has changed by comparing itself with it, and a reset to it is only a thaw. It
//! costs the pages that the pod has changed since, and nothing depends on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tiffin_proto::Fd;
use tiffin_proto::channel::Channel;
use tiffin_proto::shim::Machine;
use tiffin_store::Snapshot;
use tiffin_vm::Frozen;
use tiffin_vm::snapshot::Base;
use tokio::time::{Instant, sleep};

const KEPT_FOR: Duration = Duration::from_secs(600);
const TIDY_EVERY: Duration = Duration::from_secs(1);
const PERCENT_TO_LEAVE_AVAILABLE: u64 = 20;

/// By the uid of the pod.
#[derive(Default)]
pub struct Warm(Mutex<HashMap<String, (Arc<Kept>, Instant)>>);

pub struct Kept {
    snapshot: Snapshot,
    state: tokio::sync::Mutex<Frozen>,
    files: Option<Fd>,
    /// It closes when the pod has ended.
    shim: Channel,
}

impl Kept {
    pub fn new(snapshot: Snapshot, state: Frozen, files: Option<Fd>, shim: Channel) -> Self {
        // A node that runs out of memory is to take this first. If it has gone, its first use shows that.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", state.pid()), "1000");
        Self { snapshot, state: state.into(), files, shim }
    }
}

impl Warm {
    pub fn keep(&self, pod_uid: &str, kept: Kept) {
        self.0.lock().unwrap().insert(pod_uid.into(), (kept.into(), Instant::now()));
    }

    pub async fn base(&self, pod_uid: &str, relative: &Frozen) -> Option<Base> {
        let kept = self.of(pod_uid)?;
        let mut state = Some(kept.state.lock().await).filter(|state| state.is_related_to(relative))?;
        Some(Base { snapshot: kept.snapshot.clone(), state: Some(state.copy().await.ok()?) })
    }

    /// Only the pod itself gets it, so that no other becomes a relative of its process. With the file server's state.
    pub async fn copy(&self, pod_uid: &str, id: &str) -> Option<(Machine, Option<Fd>)> {
        let kept = self.of(pod_uid).filter(|kept| kept.snapshot.id() == id)?;
        let copy = kept.state.lock().await.copy().await.ok()?;
        Some((copy.into_machine(), kept.files.clone()))
    }

    pub fn forget(&self, id: &str) {
        self.0.lock().unwrap().retain(|_, (kept, _)| kept.snapshot.id() != id);
    }

    pub async fn keep_tidy(&self) {
        loop {
            sleep(TIDY_EVERY).await;
            let mut all = self.0.lock().unwrap();
            let has_room = all.is_empty() || has_memory_to_spare().unwrap_or(false);
            all.retain(|_, (kept, used)| {
                has_room && used.elapsed() < KEPT_FOR && kept.shim.receive::<()>().now_or_never().is_none()
            });
        }
    }

    fn of(&self, pod_uid: &str) -> Option<Arc<Kept>> {
        let mut all = self.0.lock().unwrap();
        let (kept, used) = all.get_mut(pod_uid)?;
        *used = Instant::now();
        Some(kept.clone())
    }
}

fn has_memory_to_spare() -> Option<bool> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let read =
        |key| text.lines().find_map(|line| line.strip_prefix(key)?.trim_end_matches("kB").trim().parse::<u64>().ok());
    Some(read("MemAvailable:")? * 100 >= read("MemTotal:")? * PERCENT_TO_LEAVE_AVAILABLE)
}
