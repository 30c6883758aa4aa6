//! Takes away everything but the power to act as any user on the shares that the server is handed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use libc::*;
use nix::errno::Errno;
use rustix::fs::{CWD, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule};

/// The process's own `/proc/self/fd`, which is all that it has of `/proc`.
pub const DESCRIPTORS: &str = "/fd";

/// The guest's kernel decides what its users may do, so the host's need not. Without `CAP_MKNOD` no device can be
/// made, without `CAP_SETFCAP` no file gets capabilities, and without `CAP_FSETID` a write clears the setuid bit.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID);

/// Nothing here makes a socket, a process or a mount, opens a file by its handle, or signals anyone.
#[rustfmt::skip]
const SYSTEM_CALLS: &[c_long] = &[
    // The monitor's stream and the shim's channel.
    SYS_poll, SYS_ppoll, SYS_restart_syscall, SYS_read, SYS_write, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_close,
    // Acting as the guest's user.
    SYS_setfsuid, SYS_setfsgid, SYS_setgroups,
    // Names.
    SYS_openat, SYS_openat2, SYS_getdents64, SYS_readlinkat,
    SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2,
    // Attributes.
    SYS_statx, SYS_fstatfs, SYS_fchmodat, SYS_fchownat, SYS_utimensat,
    SYS_getxattr, SYS_setxattr, SYS_listxattr, SYS_removexattr,
    // Contents.
    SYS_pread64, SYS_pwrite64, SYS_pwritev2, SYS_lseek, SYS_ftruncate, SYS_fallocate, SYS_copy_file_range,
    SYS_fsync, SYS_fdatasync, SYS_dup,
    // The allocator, hosts whose clock needs a call, and the end.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_clock_gettime, SYS_sigaltstack, SYS_exit_group,
];

/// Closes whatever the shim's libraries may have left open across `exec`.
pub fn close_stray_descriptors() -> nix::Result<()> {
    // SAFETY: it is called before this program owns any descriptor but its standard streams.
    Errno::result(unsafe { syscall(SYS_close_range, 3, c_uint::MAX, 0) }).map(drop)
}

/// The process must have one thread, and be root. Gives the number of files that it may have open.
pub fn enter() -> Result<usize> {
    let most_files = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
    // The guest has applied its own.
    process::umask(Mode::empty());
    leave_file_system().context("cannot enter an empty mount namespace")?;
    keep_few_capabilities().context("cannot drop privileges")?;
    filter_system_calls().context("cannot install the system call filter")?;
    Ok(most_files.map_or(usize::MAX, |most| most as usize))
}

fn leave_file_system() -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", OpenTreeFlags::OPEN_TREE_CLONE)?;
    // It holds only the points at which the shim attaches shares.
    mount::mount("empty", "/proc", "tmpfs", MountFlags::NODEV | MountFlags::NOEXEC, c"size=4k,nr_inodes=4k")?;
    process::chdir("/proc")?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::fs::mkdir(DESCRIPTORS, Mode::empty())?;
    Ok(mount::move_mount(descriptors, "", CWD, DESCRIPTORS, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn keep_few_capabilities() -> rustix::io::Result<()> {
    // Or the kernel would take them away whenever the server acts as a user other than root.
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let kept = thread::capabilities(None)?.permitted & CAPABILITIES;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

fn filter_system_calls() -> Result<()> {
    let only = |argument, test, value| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
    };
    let mut allowed: BTreeMap<_, _> = SYSTEM_CALLS.iter().map(|&call| (call, Vec::new())).collect();
    allowed.insert(SYS_mmap, vec![only(2, MaskedEq(PROT_EXEC as u64), 0)?]);
    // A debug build checks each descriptor that it closes.
    allowed.insert(SYS_fcntl, vec![only(1, Eq, F_GETFD as u64)?]);
    let (others, listed) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let filter = SeccompFilter::new(allowed, others, listed, seccompiler::TargetArch::x86_64)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
