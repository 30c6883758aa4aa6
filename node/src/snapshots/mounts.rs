//! Snapshots as files, which all pods that are restored from one map and so share.
//!
//! Each chunk is verified when a guest first needs it. All are also verified once, beside the running guests, so that
//! damage shows at once and by name. Whoever maps the memory has it with a shared `flock`, as with image layers.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use nix::poll::{PollFd, PollFlags, poll};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{HUGE_PAGE, IMAGE_SLOTS, Template};
use tiffin_proto::sparse::data_ranges;
use tiffin_store::Snapshot;
use tiffin_vm::snapshot::Mount;
use tiffin_vm::{Install, read_only};
use tokio::time::{Instant, sleep};

use super::FILES;
use super::work::blocking;
use crate::flights::Flights;
use crate::layers::Layers;

const KEPT_FOR: Duration = Duration::from_secs(600);
const TIDY_EVERY: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;

pub struct Mounts {
    install: Install,
    /// By the id of the snapshot, with the time of their last use.
    kept: Arc<Mutex<HashMap<String, (Files, Instant)>>>,
    flights: Flights<String, Files>,
}

#[derive(Clone)]
pub struct Files {
    pub template: Template,
    /// The state of the file server.
    pub server: Option<Fd>,
    /// The reading of all chunks, which begins when it is first awaited.
    verdict: Shared<BoxFuture<'static, Result<(), String>>>,
    is_preloaded: Arc<AtomicBool>,
}

impl Mounts {
    pub fn new(install: Install) -> Self {
        Self { install, kept: Arc::default(), flights: Flights::new(AT_ONCE) }
    }

    /// Fails if the snapshot is known to be damaged.
    pub async fn lend(&self, snapshot: &Snapshot, layers: &Layers) -> Result<Files> {
        let kept = self.get(snapshot.id());
        if let Some(Err(damage)) = kept.as_ref().and_then(|files| files.verdict.peek()) {
            return Err(anyhow!("{damage}"));
        }
        let mut files = match kept.filter(Files::has_pager) {
            Some(files) => files,
            None => self.flights.join(snapshot.id().into(), self.mount(snapshot.clone(), layers)).await?,
        };
        self.kept.lock().unwrap().entry(snapshot.id().into()).and_modify(|(_, used)| *used = Instant::now());
        let memory = files.memory()?;
        memory.lock_shared()?;
        files.template.memory = Fd::new(memory);
        Ok(files)
    }

    /// Of a snapshot that has been lent. Its chunks are read once, however many ask.
    pub async fn verify(&self, id: &str) -> Result<()> {
        let Some(verdict) = self.get(id).map(|files| files.verdict) else { return Ok(()) };
        verdict.await.map_err(|damage| anyhow!(damage))
    }

    /// Brings a lent snapshot's memory into the page cache, once, so that a pod which waits has it at hand later.
    pub fn preload(&self, id: &str) {
        let Some(files) = self.get(id).filter(|files| !files.is_preloaded.swap(true, Ordering::Relaxed)) else {
            return;
        };
        tokio::task::spawn_blocking(move || {
            let (memory, mut block) = (files.memory()?, vec![0; HUGE_PAGE as usize]);
            let mut blocks =
                data_ranges(&memory, HUGE_PAGE)?.into_iter().flat_map(|range| range.step_by(HUGE_PAGE as usize));
            anyhow::Ok(blocks.try_for_each(|offset| memory.read_exact_at(&mut block, offset))?)
        });
    }

    pub fn forget(&self, id: &str) {
        release(self.kept.lock().unwrap().remove(id));
    }

    pub async fn keep_tidy(&self) {
        let is_free =
            |files: &Files| !files.has_pager() || files.memory().is_ok_and(|memory| memory.try_lock().is_ok());
        loop {
            sleep(TIDY_EVERY).await;
            let mut kept = self.kept.lock().unwrap();
            release(Vec::from_iter(kept.extract_if(|_, (files, used)| used.elapsed() >= KEPT_FOR && is_free(files))));
        }
    }

    fn get(&self, id: &str) -> Option<Files> {
        self.kept.lock().unwrap().get(id).map(|(files, _)| files.clone())
    }

    fn mount(&self, snapshot: Snapshot, layers: &Layers) -> impl Future<Output = Result<Files>> + use<> {
        let ids = snapshot.description().machine.layers.iter().take(IMAGE_SLOTS.into());
        let layers = Vec::from_iter(ids.filter_map(|id| layers.find(id)));
        let (install, kept) = (self.install.clone(), self.kept.clone());
        let work = move || {
            let mount = Mount::new(&install, snapshot.clone())?;
            let template = mount.template(|id| layers.iter().find(|layer| layer.id == id).cloned())?;
            let server = snapshot.part(FILES).map(|_| mount.open(FILES)).transpose()?;
            let verdict = verify(snapshot.clone()).boxed().shared();
            let files = Files { template, server, verdict, is_preloaded: Arc::default() };
            kept.lock().unwrap().insert(snapshot.id().into(), (files.clone(), Instant::now()));
            Ok(files)
        };
        async { blocking(work).await }
    }
}

impl Files {
    fn memory(&self) -> Result<File> {
        Ok(read_only(&self.template.memory)?.into_inner()?)
    }

    fn has_pager(&self) -> bool {
        let has_ended = |pager: &Fd| poll(&mut [PollFd::new(pager.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1);
        !self.template.pager.iter().any(has_ended)
    }
}

/// A snapshot that is removed meanwhile is left to its pager.
async fn verify(snapshot: Snapshot) -> Result<(), String> {
    let verify = move || snapshot.verify().or_else(|error| if snapshot.is_removed() { Ok(()) } else { Err(error) });
    blocking(verify).await.map_err(|error| format!("{error:#}"))
}

/// Freeing the pages of a large file is slow.
fn release(files: impl Send + 'static) {
    tokio::task::spawn_blocking(|| drop(files));
}
