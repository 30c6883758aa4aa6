//! What the two block devices store: the pod's writable disk, and its images.

mod images;
mod layered;

use std::io;

pub use images::Images;
pub use layered::Layered;

use crate::virtio::Buffers;

pub const BLOCK: u64 = 4096;

/// Every range is whole blocks, inside the disk.
pub trait Disk: Send {
    const WRITABLE: bool;

    fn bytes(&self) -> u64;

    fn read(&self, offset: u64, into: Buffers) -> io::Result<()>;

    fn write(&mut self, _offset: u64, _from: &mut Buffers) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    /// What the range holds afterwards is unspecified.
    fn discard(&mut self, _offset: u64, _bytes: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
