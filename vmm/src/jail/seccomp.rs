//! The system calls that the monitor may make. Any other kills it.
//!
//! Nothing here opens a path, makes a socket, runs a program, or signals or reads another process.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule};

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors that were handed over: disks, tap, sockets, the console log.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_lseek, SYS_fallocate, SYS_ftruncate, SYS_fdatasync, SYS_close, SYS_dup2, SYS_dup3,
    // Lengths of files. With the root empty and unreadable, a path finds nothing.
    SYS_fstat, SYS_newfstatat, SYS_statx,
    // The owner's channel, and the streams to the agent and the file server. All are connected.
    SYS_recvfrom, SYS_sendto, SYS_recvmsg, SYS_sendmsg, SYS_shutdown,
    // The event loop.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_eventfd2,
    // The allocator.
    SYS_brk, SYS_munmap, SYS_mremap,
    // Starting and parking threads. `clone3` is answered by the other filter.
    SYS_clone3, SYS_futex, SYS_gettid, SYS_rseq, SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list,
    SYS_sigaltstack, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_restart_syscall,
    // Kicking a vCPU.
    SYS_timer_create, SYS_timer_settime, SYS_timer_delete, SYS_rt_sigtimedwait,
    // The entropy device, and hosts whose clock needs a call.
    SYS_getrandom, SYS_clock_gettime,
    SYS_exit, SYS_exit_group,
];

/// The KVM requests in use, by the number that follows KVM's letter.
#[rustfmt::skip]
const KVM_REQUESTS: &[u64] = &[
    0x01, 0x03, 0x04, 0x05,             // create a VM; ask for extensions, the run area's size, CPUID
    0x41, 0x46, 0x47, 0x60, 0x79,       // set up: vCPU, RAM, TSS, interrupt controllers, doorbells
    0x61, 0x80, 0x8b, 0x90,             // run: interrupt, enter the guest, signal mask, CPUID
    0x62, 0x63, 0x7b, 0x7c,             // freeze and thaw: interrupt controllers, clock
    0x81, 0x82, 0x83, 0x84, 0x88, 0x89, // registers, segments, MSRs
    0x8e, 0x8f, 0x98, 0x99, 0x9f, 0xa0, // APIC, run state, events
    0xa1, 0xa2, 0xa4, 0xa5, 0xa6, 0xa7, // debug registers, vector state
    0xa3,                               // the counter's rate: 0xa2 also sets it
];

pub fn install() -> Result<()> {
    let mut allowed: BTreeMap<_, _> = ALWAYS.iter().map(|&call| (call, Vec::new())).collect();
    let kvm = KVM_REQUESTS.iter().map(|number| u64::from(kvm_bindings::KVMIO) << 8 | number);
    allowed.insert(SYS_ioctl, any_of(1, MaskedEq(0xffff), kvm)?);
    // Not F_SETOWN, which would direct a signal at another process.
    allowed.insert(SYS_fcntl, any_of(1, Eq, [F_DUPFD_CLOEXEC, F_GETFD].map(|command| command as u64))?);
    allowed.insert(SYS_madvise, any_of(2, Eq, [MADV_DONTNEED, MADV_HUGEPAGE].map(|advice| advice as u64))?);
    for call in [SYS_mmap, SYS_mprotect] {
        allowed.insert(call, any_of(2, MaskedEq(PROT_EXEC as u64), [0])?);
    }
    // Exactly what the C library passes for `fork` and for a thread: no new namespace, no other parent.
    let fork = CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | SIGCHLD;
    let shared = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_SYSVSEM;
    let thread = shared | CLONE_THREAD | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
    allowed.insert(SYS_clone, any_of(0, Eq, [fork as u64, thread as u64])?);

    // A filter cannot read the flags of `clone3`. Told that it is missing, the C library uses `clone`.
    apply([(SYS_clone3, Vec::new())].into(), SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow)?;
    apply(allowed, SeccompAction::Allow, SeccompAction::KillProcess)
}

fn any_of(argument: u8, test: SeccompCmpOp, values: impl IntoIterator<Item = u64>) -> Result<Vec<SeccompRule>> {
    let condition = |value| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test.clone(), value);
    values.into_iter().map(|value| Ok(SeccompRule::new(vec![condition(value)?])?)).collect()
}

fn apply(rules: BTreeMap<c_long, Vec<SeccompRule>>, listed: SeccompAction, others: SeccompAction) -> Result<()> {
    let program: BpfProgram = SeccompFilter::new(rules, others, listed, seccompiler::TargetArch::x86_64)?.try_into()?;
    Ok(seccompiler::apply_filter(&program)?)
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    /// Whether a filtered child outlives a call whose arguments name nothing.
    fn survives(call: c_long, second: c_long, third: c_long) -> bool {
        // SAFETY: the child only allocates, which the C library makes safe after a fork, and exits.
        match unsafe { fork() }.unwrap() {
            // SAFETY: the first argument is no valid descriptor, address or process, so the call does nothing.
            ForkResult::Child => unsafe {
                prctl(PR_SET_DUMPABLE, 0);
                let installed = install().is_ok();
                syscall(call, c_long::from(i32::MAX), second, third);
                _exit(i32::from(!installed))
            },
            ForkResult::Parent { child } => match waitpid(child, None).unwrap() {
                WaitStatus::Exited(_, 0) => true,
                WaitStatus::Signaled(_, Signal::SIGSYS, _) => false,
                other => panic!("call {call}: {other:?}"),
            },
        }
    }

    #[test]
    fn files_sockets_signals_and_other_processes_are_out_of_reach() {
        assert!(survives(SYS_write, 0, 0));
        assert!(survives(SYS_ioctl, 0xae80, 0));
        let forbidden = [SYS_openat, SYS_socket, SYS_connect, SYS_execve, SYS_kill, SYS_tgkill, SYS_pidfd_open];
        for call in forbidden.into_iter().chain([SYS_ptrace, SYS_process_vm_readv, SYS_unshare, SYS_clone]) {
            assert!(!survives(call, 0, 0), "call {call} is allowed");
        }
        assert!(!survives(SYS_fcntl, F_SETOWN.into(), 0));
        assert!(!survives(SYS_ioctl, TUNSETIFF as c_long, 0));
        assert!(!survives(SYS_mprotect, 0, PROT_EXEC.into()));
    }
}
