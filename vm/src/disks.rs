//! The top layers of a VM's writable disks.
//!
//! A top layer lies in the directory in which the kubelet would find that disk's files under runc. So the kubelet
//! measures, limits and evicts as it always does, and believes nothing that the guest says.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;
use tiffin_proto::Fd;
use tiffin_proto::monitor::{DISK_SLOT_BYTES, Seal, Top};

use crate::files;

/// The name of the disk that a blank guest has mounted, until its first container takes it.
pub const SPARE: &str = "";
const PREFIX: &str = ".tiffin-disk-";

/// Dropping it takes the file's name away, so a sealed layer goes with its last user.
pub struct TopLayer {
    pub top: Top,
    name: Option<TempPath>,
}

impl TopLayer {
    /// Nobody is charged for it, so it holds no more than a guest with this much RAM can have waiting to be written.
    pub fn unnamed(ram: u64) -> Result<Self> {
        Ok(Self::of(files::disk_layer()?, ram))
    }

    pub fn of(file: File, limit: u64) -> Self {
        Self { top: Top { file: Fd::new(file), limit }, name: None }
    }

    /// Removes what an earlier VM of the pod has left there.
    pub fn first_in(directory: &Path) -> Result<Self> {
        for entry in fs::read_dir(directory).with_context(|| format!("cannot list {directory:?}"))?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
                fs::remove_file(entry.path())?;
            }
        }
        Self::named_in(directory)
    }

    fn named_in(directory: &Path) -> Result<Self> {
        let file = tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory);
        let (file, name) = file.with_context(|| format!("cannot create a disk in {directory:?}"))?.into_parts();
        Ok(Self { name: Some(name), ..Self::of(file, DISK_SLOT_BYTES) })
    }

    pub fn directory(&self) -> Option<PathBuf> {
        self.name.as_ref()?.parent().map(PathBuf::from)
    }

    /// An empty layer in the same place.
    pub fn successor(&self) -> Result<Self> {
        self.directory().map_or_else(|| Self::unnamed(self.top.limit), |directory| Self::named_in(&directory))
    }

    pub fn seal_for(&self, next: &Self) -> Result<Seal> {
        Ok(Seal { sealed: files::read_only(&self.top.file)?, next: next.top.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_layer_is_in_its_directory() {
        let directory = tempfile::tempdir().unwrap();
        let count = || fs::read_dir(directory.path()).unwrap().count();
        std::mem::forget(TopLayer::first_in(directory.path()).unwrap());
        let first = TopLayer::first_in(directory.path()).unwrap();
        let second = first.successor().unwrap();
        let seal = first.seal_for(&second).unwrap();
        drop(first);
        assert_eq!(count(), 1);
        assert!(seal.sealed.into_inner::<File>().unwrap().set_len(1).is_err());
        drop(second);
        assert_eq!(count(), 0);
    }
}
