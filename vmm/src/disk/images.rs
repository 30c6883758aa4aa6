//! One read-only device for all of a pod's image layers, so that adding one needs no hot-plug.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use anyhow::{Result, ensure};
use tiffin_proto::monitor::{IMAGE_SLOT_BYTES, IMAGE_SLOTS};

use super::Disk;
use crate::virtio::Buffers;

/// Empty slots, and the room behind each file, read as zeros.
#[derive(Default)]
pub struct Images(BTreeMap<u64, File>);

impl Images {
    /// A slot is filled once, since the guest caches what it has read.
    pub fn attach(&mut self, slot: u8, file: File) -> Result<()> {
        ensure!(slot < IMAGE_SLOTS, "a pod can have at most {IMAGE_SLOTS} different image layers");
        ensure!(file.metadata()?.len() <= IMAGE_SLOT_BYTES, "an image layer is over {} GiB", IMAGE_SLOT_BYTES >> 30);
        ensure!(!self.0.contains_key(&slot.into()), "image slot {slot} is taken");
        self.0.insert(slot.into(), file);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Disk for Images {
    const WRITABLE: bool = false;

    fn bytes(&self) -> u64 {
        u64::from(IMAGE_SLOTS) * IMAGE_SLOT_BYTES
    }

    fn read(&self, offset: u64, mut into: Buffers) -> io::Result<()> {
        match self.0.get(&(offset / IMAGE_SLOT_BYTES)) {
            Some(file) => into.read_all_at(file, offset % IMAGE_SLOT_BYTES)?,
            None => into.zero(),
        }
        Ok(())
    }
}
