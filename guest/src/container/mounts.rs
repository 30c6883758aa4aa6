//! A container's mount namespace.
//!
//! Everything is mounted from the inside, where the image's links mean what they say. That takes far
//! fewer system calls than resolving each path from the outside.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libcontainer::rootfs::utils::{default_devices, parse_mount, to_sflag};
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::CloneFlags;
use nix::sys::stat::{Mode, makedev, mknod, umask};
use nix::sys::statvfs::{FsFlags, statvfs};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use tiffin_proto::guest::oci;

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
    LinuxSyscall.pivot_rootfs(rootfs)?;
    for mount in spec.mounts().iter().flatten() {
        mount_kernel_filesystem(mount).with_context(|| format!("cannot mount {}", mount.destination().display()))?;
    }
    let linux = spec.linux().as_ref();
    fill_dev(linux.and_then(|linux| linux.devices().as_deref()).unwrap_or_default())?;
    binds.into_iter().try_for_each(Detached::attach)?;
    if let Some(cwd) = spec.process().as_ref().map(oci::Process::cwd) {
        fs::create_dir_all(cwd).with_context(|| format!("cannot make the working directory {}", cwd.display()))?;
    }
    for path in linux.and_then(|linux| linux.readonly_paths().as_ref()).into_iter().flatten() {
        protect(path).with_context(|| format!("cannot make {path} read-only"))?;
    }
    for path in linux.and_then(|linux| linux.masked_paths().as_ref()).into_iter().flatten() {
        mask(path).with_context(|| format!("cannot mask {path}"))?;
    }
    if spec.root().as_ref().and_then(oci::Root::readonly) == Some(true) {
        remount("/", MsFlags::MS_RDONLY)?;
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
            if *read_only { remount(destination, MsFlags::MS_RDONLY) } else { Ok(()) }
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

fn fill_dev(extra: &[oci::LinuxDevice]) -> Result<()> {
    let mask = umask(Mode::empty());
    for device in extra.iter().chain(&default_devices()) {
        let (path, number) = (device.path(), makedev(device.major() as u64, device.minor() as u64));
        let mode = Mode::from_bits_truncate(device.file_mode().unwrap_or(0o666));
        path.parent().filter(|&parent| parent != "/dev").map(fs::create_dir_all).transpose()?;
        match mknod(path, to_sflag(device.typ()), mode, number) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot make the device {}", path.display())),
        }
    }
    umask(mask);
    DEVICE_LINKS
        .iter()
        .try_for_each(|(link, target)| symlink(target, link).with_context(|| format!("cannot make {link}")))
}

/// New mounts need places to go, even in a read-only root.
fn with_writable_root(work: impl FnOnce() -> Result<()>) -> Result<()> {
    if !statvfs("/")?.flags().contains(FsFlags::ST_RDONLY) {
        return work();
    }
    remount("/", MsFlags::empty())?;
    work().and(remount("/", MsFlags::MS_RDONLY))
}

fn remount(path: impl AsRef<Path>, flags: MsFlags) -> Result<()> {
    Ok(mount(NONE, path.as_ref(), NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | flags, NONE)?)
}

fn protect(path: &str) -> Result<()> {
    match mount(Some(path), path, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE) {
        Ok(()) => remount(path, MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC),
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
