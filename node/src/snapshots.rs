//! This node's snapshots: taking them, and making pods of them again.

mod archives;
mod mounts;
mod resource;
pub mod restore;
pub mod template;
mod warm;
mod work;

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::{self, Bequest, Choice, Request};
use tiffin_store::{Budget, Description, Snapshot, Store};
use tiffin_vm::snapshot::{Base, add_file};
use tiffin_vm::{Frozen, Install};
use tokio::sync::Semaphore;

pub use self::archives::{checkpoint, expect, export, import};
use self::mounts::Mounts;
pub use self::resource::{advance, collect, follow, write_suspended};
use self::warm::{Kept, Warm};
use self::work::{Cancel, Claims, blocking};
use crate::budget;

/// The part with the state of the file server.
const FILES: &str = "files";
/// Each uses several cores.
const WRITES_AT_ONCE: usize = 2;
/// How many snapshots are remembered for their image layers.
const RECENT: usize = 16;
/// Each holds a thread for as long as its peer takes.
const ARCHIVES_AT_ONCE: usize = 8;

#[derive(clap::Args)]
#[group(id = "snapshots")]
pub struct Options {
    /// The most disk space for snapshots.
    #[arg(long, env = "TIFFIN_SNAPSHOT_BUDGET", value_name = "SIZE", default_value = "50Gi", value_parser = budget::parse)]
    snapshot_budget: Budget,
}

pub struct Snapshots {
    store: Store,
    warm: Warm,
    pub mounts: Mounts,
    writes: Semaphore,
    archives: Semaphore,
    /// By pod. Its next snapshot waits for the present one, and builds on it.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// With their namespaces, the newest first.
    recent: Mutex<VecDeque<(String, Snapshot)>>,
    claims: Claims,
    /// What the next sandbox of each of these pods starts from.
    expected: Mutex<HashMap<String, Snapshot>>,
}

impl Snapshots {
    pub fn open(directory: &Path, install: Install, Options { snapshot_budget }: Options) -> Result<Self> {
        let (warm, turns, recent, claims, expected) = Default::default();
        let (store, mounts) = (Store::open(directory, snapshot_budget)?, Mounts::new(install));
        let [writes, archives] = [WRITES_AT_ONCE, ARCHIVES_AT_ONCE].map(Semaphore::new);
        Ok(Self { store, warm, mounts, writes, archives, turns, recent, claims, expected })
    }

    pub fn expected(&self, pod_uid: &str) -> Option<Snapshot> {
        self.expected.lock().unwrap().get(pod_uid).cloned()
    }

    /// Lets go of the frozen states and the mounts that are no longer worth their room.
    pub async fn keep_tidy(&self) {
        tokio::join!(self.warm.keep_tidy(), self.mounts.keep_tidy());
    }

    /// Freezes a pod, and writes it while it runs on. Dropping the call cancels it.
    async fn take(
        &self,
        id: &str,
        pod: &PodRef,
        spec: Option<&Pod>,
        containers: Choice,
        keep: bool,
    ) -> Result<Snapshot> {
        let _turn = self.turn(&pod.uid).lock_owned().await;
        let request = Request::Snapshot { uid: pod.uid.clone(), containers };
        let (bequest, shim) = shim::ask(&pod.namespace, &pod.name, &request).await?;
        let files = bequest.files.clone();
        let (snapshot, state) = self.write(id, pod, spec, bequest, SystemTime::now()).await?;
        if keep {
            self.warm.keep(&pod.uid, Kept::new(snapshot.clone(), state, files, shim));
            self.remember(&pod.namespace, &snapshot);
        }
        Ok(snapshot)
    }

    async fn write(
        &self,
        id: &str,
        pod: &PodRef,
        spec: Option<&Pod>,
        Bequest { machine, inheritance, files }: Bequest,
        taken_at: SystemTime,
    ) -> Result<(Snapshot, Frozen)> {
        let (template, mut state) = (spec.map(template::of).transpose()?, Frozen::receive(machine, None).await?);
        let (_slot, cancel) = (self.writes.acquire().await?, Cancel::default());
        let (base, others) = (self.base(pod, &state).await, self.recent_in(&pod.namespace));
        let (mut draft, machine) = state.save(self.store.begin(&pod.namespace, cancel.flag())?, base, others).await?;
        let description =
            Description { pod: pod.clone(), template, taken_at, quiet: state.is_quiet(), machine, inheritance };
        let id = id.to_owned();
        let snapshot = blocking(move || {
            files.iter().try_for_each(|server| add_file(&mut draft, FILES, server, None))?;
            draft.commit(&id, description)
        });
        Ok((snapshot.await?, state))
    }

    fn remember(&self, namespace: &str, snapshot: &Snapshot) {
        let mut recent = self.recent.lock().unwrap();
        recent.push_front((namespace.into(), snapshot.clone()));
        recent.truncate(RECENT);
    }

    async fn base(&self, pod: &PodRef, state: &Frozen) -> Option<Base> {
        if let Some(base) = self.warm.base(&pod.uid, state).await {
            return Some(base);
        }
        Some(Base { snapshot: self.get(&pod.namespace, state.loaded_from()?).await.ok()??, state: None })
    }

    async fn get(&self, namespace: &str, id: &str) -> Result<Option<Snapshot>> {
        let (store, namespace, id) = (self.store.clone(), namespace.to_owned(), id.to_owned());
        blocking(move || store.get(&namespace, &id)).await
    }

    /// Pods that run from it keep their files.
    fn remove(&self, namespace: &str, id: &str) -> impl Future<Output = Result<()>> + use<> {
        self.warm.forget(id);
        self.mounts.forget(id);
        let (store, namespace, id) = (self.store.clone(), namespace.to_owned(), id.to_owned());
        blocking(move || store.remove(&namespace, &id))
    }

    fn turn(&self, pod_uid: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock().unwrap();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(pod_uid).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(pod_uid.into(), Arc::downgrade(&turn));
        turn
    }

    fn recent_in(&self, namespace: &str) -> Vec<Snapshot> {
        self.recent.lock().unwrap().iter().filter(|(its, _)| its == namespace).map(|(_, it)| it.clone()).collect()
    }
}
