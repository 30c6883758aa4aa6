//! Starts a process with one `clone3`, already in its cgroup and its namespaces.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{Pid, pause, setgid, setuid};

use crate::boot::mount;

/// The C library's constant is cut to 32 bits.
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The user and group of Kubernetes' own pause process.
const PAUSE_ID: u32 = 65535;

pub struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

pub struct Place<'a> {
    pub cgroup: Option<BorrowedFd<'a>>,
    /// Those to make anew.
    pub namespaces: CloneFlags,
    /// The process whose PID namespace to join.
    pub neighbour: Option<&'a Child>,
}

impl Child {
    /// Does `work` in this process's mount namespace, or with new children going to its PID namespace.
    pub fn visit<T>(&self, namespace: CloneFlags, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let own = if namespace == CloneFlags::CLONE_NEWNS { "/proc/1/ns/mnt" } else { "/proc/1/ns/pid" };
        let own = File::open(own)?;
        setns(&self.pidfd, namespace).context("cannot enter the container")?;
        let result = work();
        setns(own, namespace).expect("the agent can return to its own namespace");
        result
    }

    fn cgroup(&self) -> Result<File> {
        let membership = fs::read_to_string(format!("/proc/{}/cgroup", self.pid))?;
        let path = membership.lines().find_map(|line| line.strip_prefix("0::")).context("it is in no cgroup")?;
        Ok(File::open(format!("/sys/fs/cgroup{path}"))?)
    }
}

/// The child runs `life`, and exits with a failure if that returns.
pub fn spawn(place: Place, life: impl FnOnce()) -> Result<Child> {
    let start = || {
        let forked = match (fork(place.namespaces, place.cgroup), place.neighbour) {
            // A container that has divided its cgroup, as a nested engine does, takes processes only in the parts.
            (Err(Errno::EBUSY | Errno::EOPNOTSUPP), Some(init)) => fork(place.namespaces, Some(init.cgroup()?.as_fd())),
            (forked, _) => forked,
        };
        let Some(child) = forked.context("cannot start a process")? else {
            // A panic must not unwind into the agent's destructors, which remove its containers.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(life));
            // SAFETY: ends the child at once, and touches no memory.
            unsafe { libc::_exit(1) }
        };
        Ok(child)
    };
    match place.neighbour {
        Some(neighbour) => neighbour.visit(CloneFlags::CLONE_NEWPID, start),
        None => start(),
    }
}

/// Gives `None` in the child.
fn fork(namespaces: CloneFlags, cgroup: Option<BorrowedFd>) -> nix::Result<Option<Child>> {
    let mut pidfd = -1;
    let arguments = libc::clone_args {
        flags: (namespaces.bits() | libc::CLONE_PIDFD) as u64 | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: &raw mut pidfd as u64,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.map_or(0, |cgroup| cgroup.as_raw_fd() as u64),
        child_tid: 0,
        parent_tid: 0,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    // SAFETY: this is a fork, of a process with one thread, so the child's copy of memory holds no lock.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) })?;
    // SAFETY: in the parent the kernel has just opened the descriptor, and nothing else owns it.
    Ok((pid > 0).then(|| Child { pid: Pid::from_raw(pid as i32), pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }))
}

/// The first process of a PID namespace that containers share. The kernel reaps its orphans for it.
pub fn idle_init() -> Result<Child> {
    let (mut settled, unsettled) = io::pipe()?;
    let namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
    let child = spawn(Place { cgroup: None, namespaces, neighbour: None }, || {
        if let Err(error) = become_pause() {
            return eprintln!("tiffin-agent: cannot start the pause process: {error:#}");
        }
        // SAFETY: no handler is installed, and nothing that owns a descriptor is used or dropped again.
        unsafe {
            let _ = signal(Signal::SIGCHLD, SigHandler::SigIgn);
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
        }
        loop {
            pause();
        }
    })?;
    drop(unsettled);
    settled.read_to_end(&mut Vec::new())?;
    Ok(child)
}

/// A container that may trace this process is to find neither the guest's files nor its privileges in it.
fn become_pause() -> Result<()> {
    prctl::set_name(c"pause")?;
    mount("pause", "/sys", "tmpfs", MsFlags::MS_RDONLY, "")?;
    LinuxSyscall.pivot_rootfs(Path::new("/sys"))?;
    prctl::set_no_new_privs()?;
    Ok(setgid(PAUSE_ID.into()).and_then(|()| setuid(PAUSE_ID.into()))?)
}
