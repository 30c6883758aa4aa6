//! Files without names. The kernel frees each when its last user has gone, however that came about.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen};
use tiffin_proto::Fd;
use tiffin_proto::node::DISK_DIRECTORY;

const CONSOLE_TAIL_BYTES: u64 = 600;

pub fn disk_layer() -> Result<File> {
    tempfile::tempfile_in(DISK_DIRECTORY).with_context(|| format!("cannot create a disk in {DISK_DIRECTORY}"))
}

/// In huge pages, so that what a guest only reads, its kernel above all, costs it few faults.
pub fn in_memory() -> Result<File> {
    let create = || {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        // A host without huge pages refuses this, and is only slower.
        let _ = fsconfig_set_string(&tmpfs, "huge", "within_size");
        fsconfig_create(&tmpfs)?;
        let root = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        openat(root, ".", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR)
    };
    Ok(create().context("cannot create a file in memory")?.into())
}

pub fn read_only(file: impl AsFd) -> Result<Fd> {
    Ok(Fd::new(File::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))?))
}

/// The end of a console log, quoted, since the guest wrote it.
pub fn console_tail(console: &File) -> String {
    let length = console.metadata().map_or(0, |metadata| metadata.len());
    let mut tail = vec![0; length.min(CONSOLE_TAIL_BYTES) as usize];
    let read = console.read_at(&mut tail, length.saturating_sub(CONSOLE_TAIL_BYTES)).unwrap_or(0);
    format!("{:?}", String::from_utf8_lossy(&tail[..read]).trim())
}
