//! The guest's own file systems.

use std::env::set_current_dir;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::chroot;

const MAX_OPEN_FILES: u64 = 1 << 20;

pub fn prepare() -> Result<()> {
    ensure!(std::process::id() == 1, "this program runs only as the first process of a tiffin guest");
    crate::text::move_to_huge_pages().context("cannot move the agent's code")?;
    leave_initramfs()?;
    // The first process shares its root with the kernel's threads, and so could enter no mount namespace.
    unshare(CloneFlags::CLONE_FS)?;
    mount("dev", "/dev", "devtmpfs", MsFlags::empty(), "")?;
    mount("proc", "/proc", "proc", MsFlags::empty(), "")?;
    mount("sysfs", "/sys", "sysfs", MsFlags::empty(), "")?;
    mount("cgroup", "/sys/fs/cgroup", "cgroup2", MsFlags::empty(), "favordynmods")?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, MAX_OPEN_FILES, MAX_OPEN_FILES)?)
}

/// A container cannot pivot away from the initramfs, but it can from a file system on top of that.
fn leave_initramfs() -> Result<()> {
    mount("root", "/root", "tmpfs", MsFlags::empty(), "mode=755")?;
    set_current_dir("/root")?;
    mount(".", "/", "", MsFlags::MS_MOVE, "")?;
    Ok(chroot(".")?)
}

/// Mounts on a directory, which it makes if need be.
pub fn mount(source: &str, target: impl AsRef<Path>, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)
        .and_then(|()| Ok(nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))?))
        .with_context(|| format!("cannot mount {source} on {}", target.display()))
}
