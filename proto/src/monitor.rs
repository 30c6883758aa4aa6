//! Commands to the monitor, over the channel that it has as its standard input.
//!
//! ```text
//! new ── Boot ─────────────────> running ── Freeze ──> running, and a new frozen process
//!  └──── Load ──> frozen ── Thaw ──┘
//!                   ├──── Freeze ──> frozen, and a new frozen process
//!                   └──── Describe ──> frozen
//! ```
//!
//! Every process first sends `()`, which tells the other side its process id. It answers each
//! request with a `Reply<()>`, and exits when its channel closes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::RawFd;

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

/// A freeze sends two descriptors for each in one message.
pub const MAX_DISKS: usize = 100;
pub const HUGE_PAGE: u64 = 2 << 20;
pub const MAX_VCPUS: u8 = 32;
/// The longest request to a file server, or reply, without its length.
pub const MAX_FUSE_MESSAGE: usize = (1 << 20) + (8 << 10);

/// The RAM of a boot ends here at the latest, to leave room for devices. All other RAM is from [`ABOVE_GAP`] on.
pub const GAP: u64 = 3 << 30;
pub const ABOVE_GAP: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

/// A frozen state as read-only files, for a newly executed monitor: a blank guest, or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Template {
    /// Guest RAM at its own offsets, with holes where it holds nothing.
    pub memory: Fd,
    /// The vCPUs and devices.
    pub state: Fd,
    /// Each writable disk by its slot, with holes likewise.
    pub disks: BTreeMap<u32, Fd>,
    /// The pidfd of the process that fills these files, if one does.
    pub pager: Option<Fd>,
    pub inventory: Inventory,
}

/// Where a frozen process has its state. Root reads the rest through `/proc`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    /// The vCPUs and devices.
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    pub size: Size,
    pub memory_address: u64,
    /// The parts of RAM that are mapped from the template's file.
    pub mapped: Vec<Range<u64>>,
    /// The parts of each writable disk that hold anything, in order.
    pub disks: BTreeMap<u32, Vec<(Range<u64>, Holder)>>,
}

/// A sealed layer of a disk, which has each block at its own offset.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub fd: RawFd,
    /// It is the template's file for this disk.
    pub is_loaded: bool,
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
    /// With `kvm`, refuses a state that needs more than this node's processor has.
    Load {
        template: Template,
        kvm: Option<Fd>,
    },
    /// Forks a frozen state that serves `channel`. A running VM needs a seal for each of its disks.
    Freeze {
        channel: Fd,
        seals: BTreeMap<u32, Seal>,
    },
    Thaw(Resources),
    /// Writes its [`Layout`] into an empty file.
    Describe(Fd),
    Ping,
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
    /// Gives a tap to a VM that was thawed without one.
    Plug(Fd),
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
    /// What lies in each slot of the image device.
    pub layers: Vec<Layer>,
    /// The name of the volume in each slot of the volume device.
    pub volumes: Vec<String>,
    /// The slot of each writable disk, by name.
    pub disks: BTreeMap<String, u32>,
    pub last_disk: u32,
    /// The base of a new disk: an empty file system.
    pub blank_disk: Fd,
    /// Equal for processes that descend from one load.
    pub family: u128,
    /// The id of the snapshot that it was loaded from.
    pub snapshot: Option<String>,
}

/// One image layer as an EROFS file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// Files with equal ids have equal bytes.
    pub id: String,
    pub file: Fd,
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
    /// Whether the guest had stopped its containers.
    pub quiet: bool,
}
