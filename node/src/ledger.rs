//! What the node remembers of each of the kubelet's pods, across its own restarts.
//!
//! A pod has one file, named by its uid in hex. It holds the size that the pod may use, which for a clone
//! follows from no spec, whether its VM has run, and the snapshot that it descends from.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tiffin_proto::monitor::Size;

use crate::cluster::Cluster;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub size: Option<Size>,
    started: bool,
    pub parent: Option<String>,
}

pub struct Ledger(PathBuf);

impl Ledger {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn admit(&self, uid: &str) -> Result<()> {
        if self.read(uid).is_some() { Ok(()) } else { self.write(uid, Record::default()).map(drop) }
    }

    pub fn mark_started(&self, uid: &str, size: Size, parent: Option<String>) -> Result<()> {
        let file = self.update(uid, |record| *record = Record { size: Some(size), started: true, parent })?;
        // The pod does not wait for the disk.
        tokio::task::spawn_blocking(move || file.map(|file| file.sync_all()));
        Ok(())
    }

    /// Does nothing for a pod that is not the kubelet's.
    pub fn update(&self, uid: &str, change: impl FnOnce(&mut Record)) -> Result<Option<File>> {
        let Some(mut record) = self.read(uid) else { return Ok(None) };
        change(&mut record);
        self.write(uid, record).map(Some)
    }

    pub fn parent(&self, uid: &str) -> Option<String> {
        self.read(uid)?.parent
    }

    pub fn has_started(&self, uid: &str) -> bool {
        self.read(uid).is_some_and(|record| record.started)
    }

    pub fn size(&self, uid: &str) -> Option<Size> {
        self.read(uid)?.size
    }

    /// Forgets pods that are gone. The cache may lag, so the API server has the last word.
    pub async fn collect(&self, cluster: &Cluster) -> Result<()> {
        let mut files: HashSet<_> = fs::read_dir(&self.0)?.flatten().map(|entry| entry.path()).collect();
        files = &files - &self.paths(cluster.cached_uids());
        if !files.is_empty() {
            files.difference(&self.paths(cluster.fetch_uids().await?)).try_for_each(fs::remove_file)?;
        }
        Ok(())
    }

    fn path(&self, uid: &str) -> PathBuf {
        self.0.join(hex::encode(uid))
    }

    fn paths(&self, uids: Vec<String>) -> HashSet<PathBuf> {
        uids.iter().map(|uid| self.path(uid)).collect()
    }

    fn read(&self, uid: &str) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.path(uid)).ok()?).ok()
    }

    fn write(&self, uid: &str, record: Record) -> Result<File> {
        let write = || -> Result<File> {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            Ok(file.persist(self.path(uid))?)
        };
        write().with_context(|| format!("cannot record the pod in {}", self.0.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_started_pod_is_remembered_across_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let size = Size { vcpus: 2, memory: 1 << 30 };
        let ledger = Ledger::new(directory.path());
        ledger.admit("../uid").unwrap();
        assert!(!ledger.has_started("../uid"));
        ledger.mark_started("../uid", size, None).unwrap();
        ledger.mark_started("not the kubelet's", size, None).unwrap();
        ledger.admit("../uid").unwrap();

        let ledger = Ledger::new(directory.path());
        assert_eq!((ledger.has_started("../uid"), ledger.size("../uid")), (true, Some(size)));
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
