//! Which devices a container may open. The pod's disks, for one, hold its neighbours' files.

mod node;

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use libcontainer::rootfs::utils::default_devices;
use nix::errno::Errno;
use tiffin_proto::guest::oci::{LinuxDeviceCgroup, LinuxDeviceType, LinuxResources, Spec};

pub use self::node::Node;
use crate::cgroup::Cgroup;

const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_ATTACH: i32 = 8;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
const BPF_F_ALLOW_MULTI: u32 = 2;

// The bits of a request to the filter.
const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;
const MAKE: i32 = 1 << 16;
const READ: i32 = 2 << 16;
const WRITE: i32 = 4 << 16;
const ANYTHING: i32 = BLOCK | CHARACTER | MAKE | READ | WRITE;

const PTMX: (i64, Option<i64>) = (5, Some(2));
/// As under runc, for a VPN that has `CAP_NET_ADMIN` and makes the node itself.
const TUN: (i64, Option<i64>) = (10, Some(200));
const TERMINALS: (i64, Option<i64>) = (136, None);

/// No spec says so. But only for a privileged container does containerd leave `/sys` writable.
pub fn is_privileged(spec: &Spec) -> bool {
    let mut sysfs = spec.mounts().iter().flatten().filter(|mount| mount.typ().as_deref() == Some("sysfs"));
    sysfs.any(|mount| mount.options().iter().flatten().any(|option| option == "rw"))
}

/// Allows the requests that have only these `bits`, for these numbers or for any.
#[derive(Clone, Copy, PartialEq)]
struct Grant {
    bits: i32,
    major: Option<i64>,
    minor: Option<i64>,
}

impl Grant {
    const ALL: Self = Self { bits: ANYTHING, major: None, minor: None };

    fn standard() -> impl Iterator<Item = Self> {
        let defaults = default_devices().into_iter().map(|device| (device.major(), Some(device.minor())));
        let usable = |(major, minor)| Self { bits: ANYTHING & !BLOCK, major: Some(major), minor };
        defaults.chain([PTMX, TUN, TERMINALS]).map(usable).chain([Self { bits: BLOCK | CHARACTER | MAKE, ..Self::ALL }])
    }

    fn of(rule: &LinuxDeviceCgroup) -> Self {
        let kinds = match rule.typ().unwrap_or_default() {
            LinuxDeviceType::A => BLOCK | CHARACTER,
            LinuxDeviceType::B => BLOCK,
            LinuxDeviceType::C | LinuxDeviceType::U => CHARACTER,
            LinuxDeviceType::P => 0,
        };
        let letters = rule.access().as_deref().unwrap_or("rwm");
        let access = [('m', MAKE), ('r', READ), ('w', WRITE)].into_iter().filter(|it| letters.contains(it.0));
        let [major, minor] = [rule.major(), rule.minor()].map(|number| number.filter(|&number| number >= 0));
        Self { bits: access.fold(kinds, |bits, (_, bit)| bits | bit), major, minor }
    }
}

/// Operation, registers (source, then destination), offset and operand.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

const LOAD: u8 = 0x61;
const SET: u8 = 0xb7;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const RETURN: u8 = 0x95;

fn compile(grants: impl Iterator<Item = Grant>) -> Vec<Instruction> {
    // Registers 2, 3 and 4 get the request's bits, major and minor, and register 0 is the verdict.
    let mut program = vec![Instruction(LOAD, 0x12, 0, 0), Instruction(LOAD, 0x13, 4, 0), Instruction(LOAD, 0x14, 8, 0)];
    program.push(Instruction(SET, 0, 0, 1));
    for Grant { bits, major, minor } in grants {
        let numbers = [(3, major), (4, minor)].into_iter();
        let numbers = numbers.filter_map(|(register, number)| Some((SKIP_UNLESS_EQUAL, register, number? as i32)));
        let tests: Vec<_> = numbers.chain([(SKIP_IF_ANY_BIT, 2, ANYTHING & !bits)]).collect();
        let tests = tests.iter().zip((1..=tests.len() as i16).rev());
        program.extend(tests.map(|(&(test, register, operand), rest)| Instruction(test, register, rest, operand)));
        program.push(Instruction(RETURN, 0, 0, 0));
    }
    program.extend([Instruction(SET, 0, 0, 0), Instruction(RETURN, 0, 0, 0)]);
    program
}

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
    /// The filter that nearly all containers have.
    pub fn load() -> Result<Self> {
        Self::with(Vec::new())
    }

    fn with(extra: Vec<Grant>) -> Result<Self> {
        let program = compile(Grant::standard().chain(extra));
        let (length, instructions) = (program.len() as u32, program.as_ptr());
        let load = Load { kind: BPF_PROG_TYPE_CGROUP_DEVICE, length, instructions, license: c"".as_ptr() };
        // SAFETY: `load` has the layout that the call reads, and what it points to outlives the call.
        let loaded = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const load, size_of::<Load>()) };
        let loaded = Errno::result(loaded).context("cannot load the device filter")?;
        // SAFETY: the kernel has just opened the descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(loaded as i32) }))
    }

    /// Allows the standard devices, and those that `resources` names.
    pub fn apply(&self, cgroup: &Cgroup, resources: &LinuxResources) -> Result<()> {
        let rules = resources.devices().iter().flatten();
        let mut extra = Vec::new();
        for rule in rules.skip_while(|rule| !rule.allow()) {
            ensure!(rule.allow(), "tiffin does not support a device rule that takes back an earlier one");
            extra.push(Grant::of(rule));
        }
        match extra[..] {
            [] => self.attach(cgroup),
            _ if extra.contains(&Grant::ALL) => Ok(()),
            _ => Self::with(extra)?.attach(cgroup),
        }
    }

    fn attach(&self, cgroup: &Cgroup) -> Result<()> {
        let attach =
            [cgroup.as_fd().as_raw_fd() as u32, self.0.as_raw_fd() as u32, BPF_CGROUP_DEVICE, BPF_F_ALLOW_MULTI];
        // SAFETY: `attach` has the layout that the call reads, and holds no pointer.
        let attached =
            unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, &raw const attach, size_of_val(&attach)) };
        Errno::result(attached).map(drop).context("cannot attach the device filter")
    }
}
