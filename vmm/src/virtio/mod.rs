//! Virtio devices, on the MMIO transport.
//!
//! [`Ring`] checks what the guest wrote, once; a device sees only [`Buffers`] that lie in guest RAM.

mod balloon;
mod block;
mod buffers;
mod entropy;
mod files;
mod mmio;
mod net;
mod ring;
#[cfg(test)]
mod tests;
mod vsock;

use std::os::fd::BorrowedFd;

use anyhow::Result;
pub use balloon::Balloon;
pub use block::Block;
pub use buffers::Buffers;
pub use entropy::Entropy;
pub use files::Files;
pub use mmio::{Mmio, MmioState, watch_host};
pub use net::Net;
use ring::{Chain, Ring};
pub use vsock::{Vsock, VsockState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The guest may have queued something.
    Guest,
    /// [`Device::host`] has become readable or writable.
    Host,
    /// A moment has passed since [`Device::wants_retry`].
    Retry,
}

/// What the guest's driver learns about a device.
pub struct Description {
    pub kind: u32,
    /// Bit numbers, besides those of the transport.
    pub features: &'static [u32],
    pub queues: usize,
    /// Whether KVM takes its doorbell without leaving the kernel. That costs time at each thaw.
    pub busy: bool,
}

/// The transport freezes and thaws the queues. A device that has more state hands it to the bus.
pub trait Device: Send {
    fn describe(&self) -> Description;

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Watched for edges, so the device has to use it until it would block.
    fn host(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wants_retry(&self) -> bool {
        false
    }

    /// Does all that can be done now, and keeps no chain that a freeze does not wait for. An error stops the device.
    fn process(&mut self, rings: &mut [Ring], cause: Cause) -> Result<()>;
}
