//! Takes away everything but the descriptors that the monitor is handed.
//!
//! It runs once, before the first request, and every forked relative inherits it. So it uses nothing
//! that nests, such as PID namespaces or Landlock, and the depth of a fork has no limit.

mod seccomp;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{Gid, Pid, Uid, chdir, pivot_root, setgroups, setresgid, setresuid, setsid};

/// Each family runs as this number plus its first process id, far above ordinary and subordinate users.
const FIRST_USER: u32 = 0x7000_0000;

/// The process must have one thread, and be root.
pub fn enter() -> Result<()> {
    // A clone must not share the fate of the process group that started its family.
    setsid()?;
    // SAFETY: no handler is installed. The kernel then reaps frozen children by itself.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    // SAFETY: it only sets a number. With more arenas, the allocator would try to read files.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    leave_file_system().context("cannot enter an empty mount namespace")?;
    give_up_root().context("cannot drop privileges")?;
    seccomp::install().context("cannot install the system call filter")
}

fn leave_file_system() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    // Any directory would do, and this one always exists.
    mount(Some("empty"), "/proc", Some("tmpfs"), MsFlags::MS_RDONLY, Some("mode=0500"))?;
    chdir("/proc")?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)
}

fn give_up_root() -> nix::Result<()> {
    let id = FIRST_USER + Pid::this().as_raw() as u32;
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    setgroups(&[])?;
    setresgid(group, group, group)?;
    setresuid(user, user, user)?;
    // No core dump of guest memory, and no debugger of the same user.
    prctl::set_dumpable(false)
}
