//! What lies in the slots of the three block devices: writable disks, image layers, and the node's block devices.

mod image;
mod layered;
mod volume;

use std::collections::BTreeMap;
use std::io;

pub use image::Image;
pub use layered::Layered;
pub use volume::Volume;

use crate::virtio::Buffers;

pub const BLOCK: u64 = 4096;

pub type Slots<D> = BTreeMap<u32, D>;

/// Every range is whole blocks, inside the slot.
pub trait Disk: Send {
    const SLOTS: u32;
    const SLOT_BYTES: u64;
    const BLOCK: u64 = BLOCK;
    /// The virtio feature that tells the guest what it can do beyond reading, or that it cannot write.
    const FEATURE: u32;

    fn read(&self, offset: u64, into: Buffers) -> io::Result<()>;

    fn write(&mut self, _offset: u64, _from: &mut Buffers) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn discard(&mut self, _offset: u64, _bytes: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
