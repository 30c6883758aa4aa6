//! Snapshots as verified, uncompressed files, which all pods that are restored from one map and so share.
//!
//! The files have no names, so none is ever trusted after a restart. Whoever maps the memory has it with a shared
//! `flock`, as with image layers.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{IMAGE_SLOTS, Template};
use tiffin_proto::node::DISK_DIRECTORY;
use tiffin_store::{Budget, Snapshot};
use tiffin_vm::read_only;
use tiffin_vm::snapshot::{unpack, unpack_file};
use tokio::time::{Instant, sleep};

use super::FILES;
use super::work::blocking;
use crate::flights::Flights;
use crate::layers::Layers;

const KEPT_FOR: Duration = Duration::from_secs(600);
const TIDY_EVERY: Duration = Duration::from_secs(30);
/// Each uses several cores, and counts on the disk's free space.
const AT_ONCE: usize = 2;

pub struct Unpacked {
    /// By the id of the snapshot, with the time of their last use.
    kept: Arc<Mutex<HashMap<String, (Files, Instant)>>>,
    flights: Flights<String, Files>,
    free_space: Budget,
}

#[derive(Clone)]
pub struct Files {
    pub template: Template,
    /// The state of the file server.
    pub server: Option<Fd>,
}

impl Unpacked {
    pub fn new(budget: Budget) -> Self {
        Self { kept: Arc::default(), flights: Flights::new(AT_ONCE), free_space: Budget { bytes: u64::MAX, ..budget } }
    }

    pub async fn lend(&self, snapshot: &Snapshot, layers: &Layers) -> Result<Files> {
        let kept = self.kept.lock().unwrap().get(snapshot.id()).map(|(files, _)| files.clone());
        let mut files = match kept {
            Some(files) => files,
            None => self.flights.join(snapshot.id().into(), self.unpack(snapshot.clone(), layers)).await?,
        };
        self.kept.lock().unwrap().entry(snapshot.id().into()).and_modify(|(_, used)| *used = Instant::now());
        let memory: File = read_only(&files.template.memory)?.into_inner()?;
        memory.lock_shared()?;
        files.template.memory = Fd::new(memory);
        Ok(files)
    }

    pub fn forget(&self, id: &str) {
        let files = self.kept.lock().unwrap().remove(id);
        // Freeing a large file is slow.
        tokio::task::spawn_blocking(|| drop(files));
    }

    pub async fn keep_tidy(&self) {
        loop {
            sleep(TIDY_EVERY).await;
            let kept = self.kept.clone();
            tokio::task::spawn_blocking(move || drop_unused(&kept, KEPT_FOR));
        }
    }

    fn unpack(&self, snapshot: Snapshot, layers: &Layers) -> impl Future<Output = Result<Files>> + use<> {
        let ids = snapshot.description().machine.layers.iter().take(IMAGE_SLOTS.into());
        let (layers, kept, free_space) =
            (Vec::from_iter(ids.filter_map(|id| layers.find(id))), self.kept.clone(), self.free_space);
        let work = move || {
            let room = || free_space.allowance(Path::new(DISK_DIRECTORY), 0);
            let make_room = |bytes: u64| {
                let bytes = bytes + snapshot.part(FILES).map_or(0, |part| part.data_bytes());
                if room()? < bytes {
                    drop_unused(&kept, Duration::ZERO);
                }
                ensure!(room()? >= bytes, "it needs {} MiB in {DISK_DIRECTORY}, and the disk is too full", bytes >> 20);
                Ok(())
            };
            let template = unpack(&snapshot, |id| layers.iter().find(|layer| layer.id == id).cloned(), make_room)?;
            let server = snapshot.part(FILES).map(|_| unpack_file(&snapshot, FILES)).transpose()?;
            let files = Files { template, server };
            kept.lock().unwrap().insert(snapshot.id().into(), (files.clone(), Instant::now()));
            Ok(files)
        };
        async { blocking(work).await }
    }
}

fn drop_unused(kept: &Mutex<HashMap<String, (Files, Instant)>>, idle: Duration) {
    let is_free = |files: &Files| {
        let memory = read_only(&files.template.memory).and_then(|memory| Ok(memory.into_inner::<File>()?));
        memory.is_ok_and(|memory| memory.try_lock().is_ok())
    };
    let is_unused = |_: &String, (files, used): &mut (Files, Instant)| used.elapsed() >= idle && is_free(files);
    // They are closed after the lock is released.
    let _unused = Vec::from_iter(kept.lock().unwrap().extract_if(is_unused));
}
