//! Makes the mounts that the server is handed. It cannot make, change or leave one itself.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, FileType, Mode, fstat, mkdir, mknodat, unlinkat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use tiffin_proto::Fd;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::{Options, PATIENCE, ReadOnly};

/// Copies the mounts at and below `source` into a tree that hangs nowhere, and lives while its descriptor is open.
pub async fn copy(source: &Path, options: Options) -> Result<Fd> {
    let source = source.to_owned();
    on_own_thread(move || {
        // containerd has resolved a source that is a link, so one found here was put there since.
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let root = open_tree(CWD, &source, flags | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        let kind = match FileType::from_raw_mode(fstat(&root)?.st_mode) {
            FileType::Directory | FileType::RegularFile => return restrict(&root, options).map(|()| Fd::new(root)),
            FileType::Socket => "a socket",
            FileType::Fifo => "a FIFO",
            FileType::Symlink => "a symbolic link",
            _ => "a device",
        };
        bail!("it is {kind}, and only directories and regular files reach into a VM")
    })
    .await
}

fn restrict(root: &OwnedFd, options: Options) -> Result<()> {
    use libc::*;
    let change = |reach: c_int, attr_set, propagation| {
        let new = mount_attr { attr_set, attr_clr: 0, propagation, userns_fd: 0 };
        let (fd, flags, size) = (root.as_raw_fd(), AT_EMPTY_PATH | reach, size_of_val(&new));
        // SAFETY: the call only reads the path and `new`, whose size it is given.
        let result = unsafe { syscall(SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const new, size) };
        Errno::result(result).map(drop).context("cannot restrict its mount")
    };
    let inert = MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NOSYMFOLLOW;
    change(AT_RECURSIVE, inert, if options.follows_host_mounts { MS_SLAVE } else { MS_PRIVATE })?;
    match options.read_only {
        ReadOnly::No => Ok(()),
        ReadOnly::Top => change(0, MOUNT_ATTR_RDONLY, 0),
        ReadOnly::All => change(AT_RECURSIVE, MOUNT_ATTR_RDONLY, 0),
    }
}

/// Whether anything is mounted below `source`, not counting what is mounted on it.
pub fn has_submounts(source: &Path) -> io::Result<bool> {
    let escape = |&byte: &u8| if b" \t\n\\".contains(&byte) { format!("\\{byte:03o}").into() } else { vec![byte] };
    let prefix = Vec::from_iter(source.canonicalize()?.join("").as_os_str().as_bytes().iter().flat_map(escape));
    let table = std::fs::read("/proc/thread-self/mountinfo")?;
    let mut points = table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
    Ok(points.any(|point| point.starts_with(&prefix) && point != prefix))
}

/// A tree that hangs in the server's mount namespace. The kernel propagates no mounts to one that hangs nowhere.
pub struct Attached {
    point: String,
    is_directory: bool,
}

impl Attached {
    pub async fn new(process: OwnedFd, root: &Fd) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (point, root) = (format!("/{}", NEXT.fetch_add(1, Ordering::Relaxed)), root.clone());
        within(process, move || {
            let is_directory = FileType::from_raw_mode(fstat(&root)?.st_mode).is_dir();
            if is_directory {
                mkdir(&point, Mode::empty())?;
            } else {
                mknodat(CWD, &point, FileType::RegularFile, Mode::empty(), 0)?;
            }
            move_mount(root.as_fd(), "", CWD, &point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            Ok(Self { point, is_directory })
        })
        .await
    }

    pub async fn detach(self, process: OwnedFd) -> Result<()> {
        within(process, move || {
            unmount(&self.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
            Ok(unlinkat(CWD, &self.point, if self.is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
        })
        .await
    }
}

async fn within<T: Send + 'static>(process: OwnedFd, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    on_own_thread(move || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(process, CloneFlags::CLONE_NEWNS).context("the file server has gone")?;
        work()
    })
    .await
}

/// Not a thread of the runtime's pool: the work may change namespaces, or hang on a network file system.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    timeout(PATIENCE, result).await.context("its file system does not answer")??
}
