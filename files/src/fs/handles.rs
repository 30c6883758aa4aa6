//! The files and directories that the guest has open. Only these hold descriptors.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::caller::User;
use super::shares::MAX_SHARES;

pub const MAX_HANDLES: usize = 1 << 16;
/// For the shares' roots, and for the work of one request.
const SPARE_DESCRIPTORS: usize = MAX_SHARES + 32;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
    Both,
}

impl Access {
    pub fn of(flags: u32) -> Self {
        match flags as i32 & libc::O_ACCMODE {
            libc::O_RDONLY => Self::Read,
            libc::O_WRONLY => Self::Write,
            _ => Self::Both,
        }
    }

    pub fn flags(self) -> OFlags {
        match self {
            Self::Read => OFlags::RDONLY,
            Self::Write => OFlags::WRONLY,
            Self::Both => OFlags::RDWR,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Handle {
    pub access: Access,
    pub opener: User,
    /// A clone lacks it until the share arrives, and for good if the file is no longer there.
    #[serde(skip)]
    pub file: Option<Rc<OwnedFd>>,
}

pub struct Handles {
    /// By node and number.
    pub open: BTreeMap<(u64, u64), Handle>,
    pub last_number: u64,
    limit: usize,
}

impl Handles {
    pub fn new(open_files: usize) -> Self {
        let limit = open_files.saturating_sub(SPARE_DESCRIPTORS).max(open_files / 2).min(MAX_HANDLES);
        Self { open: BTreeMap::new(), last_number: 0, limit }
    }

    pub fn check_room(&self) -> Result<()> {
        if self.open.len() < self.limit { Ok(()) } else { Err(Errno::NFILE) }
    }

    pub fn add(&mut self, node: u64, handle: Handle) -> u64 {
        self.last_number = self.last_number.wrapping_add(1);
        self.open.insert((node, self.last_number), handle);
        self.last_number
    }

    pub fn file(&self, node: u64, number: u64) -> Result<Rc<OwnedFd>> {
        self.open.get(&(node, number)).and_then(|handle| handle.file.clone()).ok_or(Errno::STALE)
    }

    pub fn of(&self, node: u64) -> impl Iterator<Item = &Handle> {
        self.open.range((node, 0)..=(node, u64::MAX)).map(|(_, handle)| handle)
    }
}
