//! Commands to the monitor, over the channel that it has as its standard input.
//!
//! ```text
//! new ── Boot ─────────────────> running ── Freeze ──> running, and a new frozen process
//!  └──── Load ──> frozen ── Thaw ──┘
//!                   ├──── Freeze ──> frozen, and a new frozen process
//!                   └──── Save ────> frozen
//! ```
//!
//! Every process first sends `()`, which tells the other side its process id. It answers each
//! request with a `Reply<()>`, and exits when its channel closes.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Fd;

/// A panic ends the VM by a triple fault. The rest skips hardware that is not there, waits, and idle wake-ups.
/// Hash tables are small, since a pod dirties a page for each bucket that it uses.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=t 8250.nr_uarts=1 swiotlb=noforce no_timer_check \
    tsc=reliable rcupdate.rcu_expedited=1 sysctl.vm.stat_interval=3600 \
    dhash_entries=16384 ihash_entries=8192 thash_entries=4096 uhash_entries=256 nf_conntrack.hashsize=4096 \
    percpu_alloc=page";

/// Each block device is a row of slots of this many bytes, so that filling one needs no hot-plug.
pub const DISK_SLOT_BYTES: u64 = 64 << 30;
pub const IMAGE_SLOT_BYTES: u64 = 64 << 30;
pub const VOLUME_SLOT_BYTES: u64 = 256 << 40;
/// So many that a slot is never used twice, and the guest never has to forget one.
pub const DISK_SLOTS: u32 = 1 << 24;
pub const IMAGE_SLOTS: u8 = 240;
pub const VOLUME_SLOTS: u8 = 64;

/// The RAM of a boot ends here at the latest, to leave room for devices. All other RAM is from [`ABOVE_GAP`] on.
pub const GAP: u64 = 3 << 30;
pub const ABOVE_GAP: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    /// Bytes of RAM, a multiple of 2 MiB.
    pub memory: u64,
}

/// The guest's addresses of RAM beyond what lies below the gap.
pub fn high_memory(boot_memory: u64, memory: u64) -> Range<u64> {
    ABOVE_GAP..ABOVE_GAP + memory - boot_memory.min(GAP)
}

/// What one running VM has from its host. No part of it is frozen.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resources {
    pub kvm: Fd,
    /// A non-blocking tap with virtio headers. Without one the guest's packets are dropped.
    pub tap: Option<Fd>,
    /// A file for the serial console, which the monitor keeps to a bounded size.
    pub console: Fd,
    /// The top layer of each writable disk, by slot: a formatted file at boot, an empty one at a thaw.
    pub disks: BTreeMap<u32, Top>,
    /// A non-blocking stream socket, connected to the agent's vsock port as soon as the guest is ready.
    pub agent: Fd,
    /// A non-blocking stream socket to a file server. Each FUSE request, and its reply, follows its length.
    pub files: Fd,
}

/// The layer of a writable disk that takes the writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Top {
    pub file: Fd,
    /// A write fails once it holds this many bytes.
    pub limit: u64,
}

/// A frozen state as files, for a monitor that is no relative of the one that saved it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    /// Guest RAM at its own offsets, with holes where it was never used.
    pub memory: Fd,
    /// The vCPUs and devices.
    pub state: Fd,
}

/// Seals the top layer of a writable disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seal {
    /// The present top layer, opened read-only.
    pub sealed: Fd,
    /// An empty file, to be the next one.
    pub next: Top,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Boot {
        size: Size,
        /// How many vCPUs it may come to have.
        max_vcpus: u8,
        kernel: Fd,
        initrd: Fd,
        resources: Resources,
    },
    /// `disk` is the one sealed layer of the saved VM's only writable disk.
    Load {
        saved: Saved,
        disk: Fd,
    },
    /// Forks a frozen state that serves `channel`. A running VM needs a seal for each of its disks.
    Freeze {
        channel: Fd,
        seals: BTreeMap<u32, Seal>,
    },
    Thaw(Resources),
    /// Writes into two empty files.
    Save(Saved),
    /// Changes a running VM.
    Change(Change),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    /// Puts a read-only file into a slot of the image device.
    AddImage {
        slot: u8,
        file: Fd,
    },
    /// Puts a block device of the node into a slot of the volume device. No frozen state has it.
    SetVolume {
        slot: u8,
        device: Fd,
    },
    AddDisk {
        slot: u32,
        base: Fd,
        top: Top,
    },
    /// Goes on writing in another file.
    MoveDisk {
        slot: u32,
        seal: Seal,
    },
    RemoveDisk {
        slot: u32,
    },
    /// Adds RAM and vCPUs, which the guest then has to bring online.
    Grow {
        size: Size,
        kvm: Fd,
    },
}

/// What a VM's owner has to know of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub size: Size,
    pub boot_memory: u64,
    /// The id of the layer in each slot of the image device.
    pub layers: Vec<String>,
    /// The name of the volume in each slot of the volume device.
    pub volumes: Vec<String>,
    /// The slot of each writable disk, by name.
    pub disks: BTreeMap<String, u32>,
    pub last_disk: u32,
    /// The base of a new disk: an empty file system.
    pub blank_disk: Fd,
}

/// A frozen process on its way from one owner to the next.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub channel: Fd,
    pub pidfd: Fd,
    pub pid: i32,
    pub inventory: Inventory,
    /// How long the source's workload stood still.
    pub pause: std::time::Duration,
}
