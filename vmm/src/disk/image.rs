//! One layer of an image.

use std::fs::File;
use std::io;

use tiffin_proto::monitor::{IMAGE_SLOT_BYTES, IMAGE_SLOTS};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_RO;

use super::Disk;
use crate::virtio::Buffers;

/// The room behind the file reads as zeros.
pub struct Image(pub File);

impl Disk for Image {
    const SLOTS: u32 = IMAGE_SLOTS as u32;
    const SLOT_BYTES: u64 = IMAGE_SLOT_BYTES;
    const FEATURE: u32 = VIRTIO_BLK_F_RO;

    fn read(&self, offset: u64, mut into: Buffers) -> io::Result<()> {
        into.read_all_at(&self.0, offset)
    }
}
