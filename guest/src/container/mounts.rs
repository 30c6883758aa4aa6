//! A container's mount namespace.
//!
//! Everything is mounted from the inside, where the image's links mean what they say. That takes far
//! fewer system calls than resolving each path from the outside.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libcontainer::rootfs::utils::parse_mount;
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use nix::NixPath;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::CloneFlags;
use nix::sys::stat::{Mode, umask};
use nix::sys::statvfs::{FsFlags, statvfs};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use tiffin_proto::guest::oci;

use super::devices::Node;
use crate::process::spawn::Child;

const NONE: Option<&str> = None;

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

#[derive(PartialEq)]
pub struct Bind {
    pub destination: PathBuf,
    pub source: PathBuf,
    pub read_only: bool,
}

/// A bind's source, as a mount that can be carried into another root.
struct Detached<'a>(&'a Bind, File);

/// Fills the caller's new mount namespace, and leaves it nothing but `rootfs`.
pub fn build(spec: &oci::Spec, rootfs: &Path, binds: &[Bind]) -> Result<()> {
    let binds = binds.iter().map(Detached::open).collect::<Result<Vec<_>>>()?;
    let devices = Node::all(spec)?;
    LinuxSyscall.pivot_rootfs(rootfs)?;
    for mount in spec.mounts().iter().flatten() {
        mount_kernel_filesystem(mount).with_context(|| format!("cannot mount {}", mount.destination().display()))?;
    }
    fill_dev(&devices)?;
    binds.into_iter().try_for_each(Detached::attach)?;
    if let Some(cwd) = spec.process().as_ref().map(oci::Process::cwd) {
        fs::create_dir_all(cwd).with_context(|| format!("cannot make the working directory {}", cwd.display()))?;
    }
    let linux = spec.linux().as_ref();
    for path in linux.and_then(|linux| linux.readonly_paths().as_ref()).into_iter().flatten() {
        protect(path).with_context(|| format!("cannot make {path} read-only"))?;
    }
    for path in linux.and_then(|linux| linux.masked_paths().as_ref()).into_iter().flatten() {
        mask(path).with_context(|| format!("cannot mask {path}"))?;
    }
    if spec.root().as_ref().and_then(oci::Root::readonly) == Some(true) {
        set_read_only("/", true)?;
    }
    Ok(())
}

/// Changes the binds of a container that stands still. Parents come before what is mounted inside them.
pub fn rebind(init: &Child, old: &[Bind], new: &[Bind]) -> Result<()> {
    let changed: Vec<_> = old.iter().chain(new).filter(|bind| old.contains(bind) != new.contains(bind)).collect();
    if changed.is_empty() {
        return Ok(());
    }
    let is_affected = |bind: &&Bind| changed.iter().any(|changed| bind.destination.starts_with(&changed.destination));
    let added = new.iter().filter(is_affected).map(Detached::open).collect::<Result<Vec<_>>>()?;
    init.visit(CloneFlags::CLONE_NEWNS, || {
        for Bind { destination, .. } in old.iter().rev().filter(is_affected) {
            umount2(destination, MntFlags::MNT_DETACH)
                .with_context(|| format!("cannot unmount {}", destination.display()))?;
        }
        with_writable_root(|| added.into_iter().try_for_each(Detached::attach))
    })
}

impl<'a> Detached<'a> {
    fn open(bind: &'a Bind) -> Result<Self> {
        let tree = open_tree(CWD, &bind.source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC);
        Ok(Self(
            bind,
            tree.with_context(|| format!("cannot open the volume for {}", bind.destination.display()))?.into(),
        ))
    }

    fn attach(self) -> Result<()> {
        let Self(Bind { destination, read_only, .. }, tree) = self;
        let attach = || {
            make_mount_point(destination, tree.metadata()?.is_dir())?;
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            move_mount(&tree, "", CWD, destination, flags)?;
            if *read_only { set_read_only(destination, true) } else { Ok(()) }
        };
        attach().with_context(|| format!("cannot mount {}", destination.display()))
    }
}

/// Follows a link to nowhere, as many images have for `/etc/resolv.conf` or `/var/run`.
fn make_mount_point(path: &Path, is_directory: bool) -> Result<()> {
    let Some(parent) = path.parent() else { return Ok(()) };
    if path.try_exists()? {
        return Ok(());
    }
    if let Ok(target) = fs::read_link(path) {
        return make_mount_point(&parent.join(target), is_directory);
    }
    make_mount_point(parent, true)?;
    Ok(if is_directory { fs::create_dir_all(path) } else { File::create(path).map(drop) }?)
}

fn mount_kernel_filesystem(spec: &oci::Mount) -> Result<()> {
    let kind = spec.typ().as_deref().map(|kind| if kind == "cgroup" { "cgroup2" } else { kind });
    let options = parse_mount(spec)?;
    make_mount_point(spec.destination(), true)?;
    Ok(mount(spec.source().as_ref(), spec.destination(), kind, options.flags, Some(&*options.data.join(",")))?)
}

fn fill_dev(devices: &[Node]) -> Result<()> {
    let mask = umask(Mode::empty());
    devices.iter().try_for_each(Node::make)?;
    umask(mask);
    DEVICE_LINKS.iter().try_for_each(|(link, target)| match symlink(target, link) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.with_context(|| format!("cannot make {link}")),
    })
}

/// New mounts need places to go, even in a read-only root.
fn with_writable_root(work: impl FnOnce() -> Result<()>) -> Result<()> {
    if !statvfs("/")?.flags().contains(FsFlags::ST_RDONLY) {
        return work();
    }
    set_read_only("/", false)?;
    work().and(set_read_only("/", true))
}

/// Unlike a remount, this keeps the mount's other flags.
fn set_read_only(path: impl AsRef<Path>, read_only: bool) -> Result<()> {
    let (attr_set, attr_clr) = if read_only { (libc::MOUNT_ATTR_RDONLY, 0) } else { (0, libc::MOUNT_ATTR_RDONLY) };
    let change = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    // SAFETY: the call reads the path and `change`, which outlive it.
    let changed = path.as_ref().with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            0,
            &raw const change,
            size_of_val(&change),
        )
    })?;
    Ok(Errno::result(changed).map(drop)?)
}

fn protect(path: &str) -> Result<()> {
    match mount(Some(path), path, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE) {
        Ok(()) => set_read_only(path, true),
        Err(Errno::ENOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn mask(path: &str) -> nix::Result<()> {
    match mount(Some("/dev/null"), path, NONE, MsFlags::MS_BIND, NONE) {
        Err(Errno::ENOTDIR) => mount(Some("tmpfs"), path, Some("tmpfs"), MsFlags::MS_RDONLY, NONE),
        Err(Errno::ENOENT) => Ok(()),
        masked => masked,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_made_at_the_end_of_a_dangling_link() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("var")).unwrap();
        symlink("../run", root.path().join("var/run")).unwrap();
        make_mount_point(&root.path().join("var/run/secrets/token"), false).unwrap();
        assert!(root.path().join("run/secrets/token").is_file());
    }
}
