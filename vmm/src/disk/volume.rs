//! A block device of the node. Unlike the other disks, it outlives the VM.

use std::fs::File;
use std::io;

use tiffin_proto::monitor::{VOLUME_SLOT_BYTES, VOLUME_SLOTS};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;

use super::Disk;
use crate::virtio::Buffers;

/// Whether it can be written depends on how the file was opened.
pub struct Volume {
    file: File,
    unflushed: bool,
}

impl Volume {
    pub fn new(file: File) -> Self {
        Self { file, unflushed: false }
    }
}

impl Disk for Volume {
    const SLOTS: u32 = VOLUME_SLOTS as u32;
    const SLOT_BYTES: u64 = VOLUME_SLOT_BYTES;
    const BLOCK: u64 = 512;
    const FEATURE: u32 = VIRTIO_BLK_F_FLUSH;

    fn read(&self, offset: u64, mut into: Buffers) -> io::Result<()> {
        into.read_all_at(&self.file, offset)
    }

    fn write(&mut self, offset: u64, from: &mut Buffers) -> io::Result<()> {
        self.unflushed = true;
        from.write_all_at(&self.file, offset)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unflushed {
            self.file.sync_data()?;
            self.unflushed = false;
        }
        Ok(())
    }
}
