//! How much of a disk may be taken.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Error, Result, ensure};

use crate::PAGE;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub bytes: u64,
    pub percent_to_leave_free: u64,
}

impl Budget {
    /// What files in `directory` may take in all, if they take `used` now.
    pub fn allowance(self, directory: &Path, used: u64) -> Result<u64> {
        let disk = rustix::fs::statvfs(directory)
            .with_context(|| format!("measuring the free space of {}", directory.display()))?;
        let free = disk.f_bavail * disk.f_frsize;
        let reserve = disk.f_blocks * disk.f_frsize / 100 * self.percent_to_leave_free;
        Ok((free + used).saturating_sub(reserve).min(self.bytes))
    }
}

/// Counts the chunks of all pools and drafts against the budget.
pub struct Account {
    root: PathBuf,
    budget: Budget,
    used: AtomicU64,
}

impl Account {
    pub fn new(root: &Path, budget: Budget) -> Self {
        Self { root: root.into(), budget, used: 0.into() }
    }

    /// Counts bytes that are on the disk already.
    pub fn count(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
    }

    /// Counts bytes that are about to be written, if they fit.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let allowance = self.budget.allowance(&self.root, self.used.load(Relaxed))?;
        let fit = self.used.fetch_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|&sum| sum <= allowance));
        ensure!(fit.is_ok(), self.no_room());
        Ok(())
    }

    pub fn release(&self, bytes: u64) {
        // A damaged file may have grown since it was counted.
        self.used.update(Relaxed, Relaxed, |used| used.saturating_sub(bytes));
    }

    /// What the disk has free, beyond what must stay so.
    pub fn free_space(&self) -> Result<u64> {
        Budget { bytes: u64::MAX, ..self.budget }.allowance(&self.root, 0)
    }

    /// Names the budget in an error that comes from a full disk.
    pub fn explain(&self, error: Error) -> Error {
        match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => error.context(self.no_room()),
            _ => error,
        }
    }

    fn no_room(&self) -> String {
        let Budget { bytes, percent_to_leave_free } = self.budget;
        format!(
            "no room for the snapshot in {}: the budget for snapshots is {} MiB and leaves {percent_to_leave_free}% of \
             the disk free, and with this one they take over {} MiB; delete some, or make more room",
            self.root.display(),
            bytes >> 20,
            self.used.load(Relaxed) >> 20,
        )
    }
}

/// What a file of this length takes on a disk.
pub fn on_disk(length: u64) -> u64 {
    length.next_multiple_of(PAGE)
}
