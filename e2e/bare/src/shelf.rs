//! A store of snapshots that goes with its test or benchmark.

use std::time::SystemTime;

use anyhow::Result;
use tempfile::TempDir;
use tiffin_proto::node::PodRef;
use tiffin_store::{Budget, Description, Snapshot, Store};
use tiffin_vm::Frozen;
use tiffin_vm::snapshot::Base;

pub struct Shelf {
    pub store: Store,
    pub root: TempDir,
}

impl Shelf {
    pub const NAMESPACE: &str = "bare";

    /// On the node's disk.
    pub fn new() -> Result<Self> {
        Self::at(tempfile::tempdir_in("/var/tmp")?)
    }

    pub fn at(root: TempDir) -> Result<Self> {
        Ok(Self { store: Store::open(root.path(), Budget { bytes: u64::MAX, percent_to_leave_free: 0 })?, root })
    }

    pub async fn save(&self, id: &str, frozen: &mut Frozen, base: Option<Base>) -> Result<Snapshot> {
        let draft = self.store.begin(Self::NAMESPACE, Default::default())?;
        let (draft, machine) = frozen.save(draft, base, Vec::new()).await?;
        let pod = PodRef { namespace: Self::NAMESPACE.into(), name: "source".into(), uid: "1".into() };
        let (taken_at, quiet, inheritance) = (SystemTime::now(), frozen.is_quiet(), Default::default());
        draft.commit(id, Description { pod, template: None, taken_at, quiet, machine, inheritance })
    }
}
