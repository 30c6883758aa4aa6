//! Keeps an unprivileged container from opening the pod's disks, which hold its neighbours' files.
//! The guest's character devices reach nothing of theirs.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use tiffin_proto::guest::oci::LinuxResources;

use crate::cgroup::Cgroup;

const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_ATTACH: i32 = 8;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
const BPF_F_ALLOW_MULTI: u32 = 2;

const CHARACTER_DEVICE: i32 = 2;
const MAKE_BLOCK_DEVICE: i32 = 1 << 16 | 1;

/// Operation, registers (source, then destination), offset and operand.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

static PROGRAM: [Instruction; 6] = [
    Instruction(0x61, 0x12, 0, 0),                 // r2 = the kind of access and of device
    Instruction(0xb7, 0x00, 0, 1),                 // allow
    Instruction(0x45, 0x02, 2, CHARACTER_DEVICE),  // if r2 has this bit, return
    Instruction(0x15, 0x02, 1, MAKE_BLOCK_DEVICE), // if r2 is this, return
    Instruction(0xb7, 0x00, 0, 0),                 // deny
    Instruction(0x95, 0x00, 0, 0),                 // return
];

/// The start of the kernel's `bpf_attr`, for loading.
#[repr(C)]
struct Load {
    kind: u32,
    length: u32,
    instructions: *const Instruction,
    license: *const libc::c_char,
}

pub struct DeviceFilter(OwnedFd);

impl DeviceFilter {
    pub fn load() -> Result<Self> {
        let (length, instructions) = (PROGRAM.len() as u32, PROGRAM.as_ptr());
        let load = Load { kind: BPF_PROG_TYPE_CGROUP_DEVICE, length, instructions, license: c"".as_ptr() };
        // SAFETY: `load` has the layout that the call reads, and points to constants.
        let program = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const load, size_of::<Load>()) };
        let program = Errno::result(program).context("cannot load the device filter")?;
        // SAFETY: the kernel has just opened the descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(program as i32) }))
    }

    /// Spares a container whose rules allow every device.
    pub fn apply(&self, cgroup: &Cgroup, resources: &LinuxResources) -> Result<()> {
        if resources.devices().iter().flatten().any(|rule| rule.allow() && rule.major().is_none_or(|major| major < 0)) {
            return Ok(());
        }
        let attach =
            [cgroup.as_fd().as_raw_fd() as u32, self.0.as_raw_fd() as u32, BPF_CGROUP_DEVICE, BPF_F_ALLOW_MULTI];
        // SAFETY: `attach` has the layout that the call reads, and holds no pointer.
        let attached =
            unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, &raw const attach, size_of_val(&attach)) };
        Errno::result(attached).map(drop).context("cannot attach the device filter")
    }
}
