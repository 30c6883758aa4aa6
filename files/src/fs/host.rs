//! The only ways in which the server gets at a file of the host. None follows a link, or opens a FIFO or a device.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, openat, openat2, statx};
use rustix::io::{Errno, Result};

use crate::jail::DESCRIPTORS;

/// So many names of any length stay below `PATH_MAX`.
const NAMES_PER_CALL: usize = 15;
const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);

/// A file of any type, held so that no rename on the host can swap it for another.
pub struct Held {
    pub fd: Rc<OwnedFd>,
    pub stat: Statx,
}

impl Held {
    pub fn new(fd: Rc<OwnedFd>) -> Result<Self> {
        Ok(Self { stat: stat(&fd, c"")?, fd })
    }

    pub fn beneath(root: &Rc<OwnedFd>, names: &[&[u8]]) -> Result<Self> {
        let mut fd = root.clone();
        for names in names.chunks(NAMES_PER_CALL) {
            fd = openat2(&fd, names.join(&b'/'), OFlags::PATH | OFlags::NOFOLLOW, Mode::empty(), CONFINED)?.into();
        }
        Self::new(fd)
    }

    /// For the calls that take no such descriptor. It leads to the file itself, even if that is a link.
    pub fn path(&self) -> String {
        format!("{DESCRIPTORS}/{}", self.fd.as_raw_fd())
    }

    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        match kind(&self.stat) {
            FileType::RegularFile | FileType::Directory => openat(CWD, self.path(), flags, Mode::empty()),
            _ => Err(Errno::PERM),
        }
    }

    pub fn create(&self, name: &CStr, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        openat2(&self.fd, name, flags | OFlags::CREATE | OFlags::EXCL, mode, CONFINED)
    }
}

/// With an empty name, of the descriptor itself.
pub fn stat(directory: impl AsFd, name: &CStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o7777)
}
