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

use serde::{Deserialize, Serialize};

use crate::Fd;

/// A panic ends the VM by a triple fault. The rest skips hardware that is not there, waits, and idle wake-ups.
/// Hash tables are small, since a pod dirties a page for each bucket that it uses.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=t 8250.nr_uarts=1 swiotlb=noforce no_timer_check \
    tsc=reliable rcupdate.rcu_expedited=1 sysctl.vm.stat_interval=3600 \
    dhash_entries=16384 ihash_entries=8192 thash_entries=4096 uhash_entries=256 percpu_alloc=page";

/// The image device has a slot for each attached file, at a multiple of this many bytes.
pub const IMAGE_SLOT_BYTES: u64 = 64 << 30;
pub const IMAGE_SLOTS: u8 = 240;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    /// Bytes of RAM, a multiple of 2 MiB.
    pub memory: u64,
}

/// What one running VM has from its host. No part of it is frozen.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resources {
    pub kvm: Fd,
    /// A non-blocking tap with virtio headers. Without one the guest's packets are dropped.
    pub tap: Option<Fd>,
    /// A file for the serial console, which the monitor keeps to a bounded size.
    pub console: Fd,
    /// The top layer of the writable disk: a formatted file at boot, an empty one at a thaw.
    pub disk: Fd,
    /// A non-blocking stream socket, connected to the agent's vsock port as soon as the guest is ready.
    pub agent: Fd,
}

/// A frozen state as files, for a monitor that is no relative of the one that saved it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    /// Guest RAM at its own offsets, with holes where it was never used.
    pub memory: Fd,
    /// The vCPUs and devices.
    pub state: Fd,
}

/// Seals the top layer of the writable disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seal {
    /// The present top layer, opened read-only.
    pub sealed: Fd,
    /// An empty file, to be the next one.
    pub next: Fd,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Boot {
        size: Size,
        kernel: Fd,
        initrd: Fd,
        resources: Resources,
    },
    /// `disk` is the one sealed layer of the saved VM's writable disk.
    Load {
        saved: Saved,
        disk: Fd,
    },
    /// Forks a frozen state that serves `channel`. A running VM needs `seal`.
    Freeze {
        channel: Fd,
        seal: Option<Seal>,
    },
    Thaw(Resources),
    /// Writes into two empty files.
    Save(Saved),
    /// Puts a read-only file into a slot of the image device.
    Attach {
        slot: u8,
        file: Fd,
    },
}

/// A frozen process on its way from one owner to the next.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub channel: Fd,
    pub pidfd: Fd,
    pub pid: i32,
    pub size: Size,
    /// The id of the layer in each slot of the image device.
    pub layers: Vec<String>,
    /// How long the source's workload stood still.
    pub pause: std::time::Duration,
}
