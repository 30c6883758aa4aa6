//! Starts a process with one `clone3`, already in its cgroup and its namespaces.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{Pid, pause};

/// The C library's constant is cut to 32 bits.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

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
}

/// The child runs `life`, and exits with a failure if that returns.
pub fn spawn(place: Place, life: impl FnOnce()) -> Result<Child> {
    let fork = || {
        let mut pidfd = -1;
        let into_cgroup = if place.cgroup.is_some() { CLONE_INTO_CGROUP } else { 0 };
        let arguments = libc::clone_args {
            flags: (place.namespaces.bits() | libc::CLONE_PIDFD) as u64 | into_cgroup,
            pidfd: &raw mut pidfd as u64,
            exit_signal: libc::SIGCHLD as u64,
            cgroup: place.cgroup.map_or(0, |cgroup| cgroup.as_raw_fd() as u64),
            child_tid: 0,
            parent_tid: 0,
            stack: 0,
            stack_size: 0,
            tls: 0,
            set_tid: 0,
            set_tid_size: 0,
        };
        // SAFETY: this is a fork, of a process with one thread, so the child's copy of memory holds no lock.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) };
        if Errno::result(pid).context("cannot start a process")? == 0 {
            // A panic must not unwind into the agent's destructors, which remove its containers.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(life));
            // SAFETY: ends the child at once, and touches no memory.
            unsafe { libc::_exit(1) }
        }
        // SAFETY: the kernel has just opened the descriptor, and nothing else owns it.
        Ok(Child { pid: Pid::from_raw(pid as i32), pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } })
    };
    match place.neighbour {
        Some(neighbour) => neighbour.visit(CloneFlags::CLONE_NEWPID, fork),
        None => fork(),
    }
}

/// The first process of a PID namespace that containers share. The kernel reaps its orphans for it.
pub fn idle_init() -> Result<Child> {
    spawn(Place { cgroup: None, namespaces: CloneFlags::CLONE_NEWPID, neighbour: None }, || {
        let _ = prctl::set_name(c"pause");
        // SAFETY: no handler is installed, and nothing that owns a descriptor is used or dropped again.
        unsafe {
            let _ = signal(Signal::SIGCHLD, SigHandler::SigIgn);
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
        }
        loop {
            pause();
        }
    })
}
