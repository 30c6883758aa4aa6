//! A writable disk: sparse files, of which only the top one is written.
//!
//! A block lies at its own offset in whichever layer wrote it last. The map that says which one is
//! ordinary memory, so `fork()` freezes it, and a read costs the same at any depth.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use tiffin_proto::monitor::{DISK_SLOT_BYTES, DISK_SLOTS, Holder};
use tiffin_proto::sparse::data_ranges;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_DISCARD;

use super::{BLOCK, Disk};
use crate::virtio::Buffers;

type LayerId = u16;

/// In place of a layer, for a block that reads as zeros.
const NONE: LayerId = 0;
const BLOCKS_PER_PAGE: u64 = 2048;
/// Bounds the open files of a VM that is frozen again and again.
const MAX_LAYERS: usize = 32;

pub struct Layered {
    layers: BTreeMap<LayerId, Layer>,
    top: LayerId,
    /// How many bytes the top layer may hold.
    limit: u64,
    map: BTreeMap<u64, Box<[LayerId; BLOCKS_PER_PAGE as usize]>>,
}

struct Layer {
    file: File,
    /// How many blocks it holds.
    blocks: u64,
    is_loaded: bool,
}

impl Layered {
    /// Until the first [`Self::push`], writes go to `file`.
    pub fn new(file: File, is_loaded: bool) -> Result<Self> {
        ensure!(file.metadata()?.len() <= DISK_SLOT_BYTES, "a disk is larger than its slot");
        let (data, top) = (data_ranges(&file, BLOCK)?, NONE + 1);
        let layers = [(top, Layer { file, blocks: 0, is_loaded })].into();
        let mut disk = Self { layers, top, limit: DISK_SLOT_BYTES, map: BTreeMap::new() };
        data.into_iter().for_each(|range| disk.assign(range.start / BLOCK..range.end / BLOCK, top));
        Ok(disk)
    }

    /// Swaps the top layer's file for the same one, opened read-only.
    pub fn seal(&mut self, read_only: File) {
        self.layers.entry(self.top).and_modify(|top| top.file = read_only);
        let sealed = std::mem::replace(&mut self.top, NONE);
        self.close_if_unused(sealed);
    }

    /// Puts an empty file on top of a sealed disk.
    pub fn push(&mut self, file: File, limit: u64) -> Result<()> {
        self.limit = limit;
        self.top =
            (1..=LayerId::MAX).find(|id| !self.layers.contains_key(id)).context("the disk has too many layers")?;
        self.layers.insert(self.top, Layer { file, blocks: 0, is_loaded: false });
        Ok(())
    }

    /// Which layer holds each range that is not zeros.
    pub fn describe(&self) -> Vec<(Range<u64>, Holder)> {
        let mut runs = Vec::<(Range<u64>, Holder)>::new();
        for (page, holders) in &self.map {
            let mut end = page * BLOCKS_PER_PAGE * BLOCK;
            for run in holders.chunk_by(LayerId::eq) {
                let start = end;
                end += run.len() as u64 * BLOCK;
                let Some(layer) = self.layers.get(&run[0]) else { continue };
                runs.push((start..end, Holder { fd: layer.file.as_raw_fd(), is_loaded: layer.is_loaded }));
            }
        }
        runs
    }

    /// Copies the smallest sealed layer into the top one if there are too many.
    pub fn compact(&mut self) -> io::Result<()> {
        let sealed = self.layers.iter().filter(|(id, _)| **id != self.top);
        let smallest = sealed.min_by_key(|(_, layer)| layer.blocks).filter(|_| self.layers.len() > MAX_LAYERS);
        let Some((&smallest, _)) = smallest else { return Ok(()) };
        let mut buffer = [0; BLOCK as usize];
        for page in self.map.keys().copied().collect::<Vec<_>>() {
            for block in page * BLOCKS_PER_PAGE..(page + 1) * BLOCKS_PER_PAGE {
                if self.holder(block) == smallest {
                    self.layers[&smallest].file.read_exact_at(&mut buffer, block * BLOCK)?;
                    self.layers[&self.top].file.write_all_at(&buffer, block * BLOCK)?;
                    self.assign(block..block + 1, self.top);
                }
            }
        }
        Ok(())
    }

    fn holder(&self, block: u64) -> LayerId {
        self.map.get(&(block / BLOCKS_PER_PAGE)).map_or(NONE, |page| page[(block % BLOCKS_PER_PAGE) as usize])
    }

    fn assign(&mut self, blocks: Range<u64>, holder: LayerId) {
        for block in blocks {
            let before = self.holder(block);
            if before == holder {
                continue;
            }
            let page = self.map.entry(block / BLOCKS_PER_PAGE).or_insert_with(|| Box::new([NONE; _]));
            page[(block % BLOCKS_PER_PAGE) as usize] = holder;
            self.layers.entry(holder).and_modify(|layer| layer.blocks += 1);
            self.layers.entry(before).and_modify(|layer| layer.blocks -= 1);
            self.close_if_unused(before);
        }
    }

    /// Sealed files have no names, so the last VM to close one frees its space.
    fn close_if_unused(&mut self, id: LayerId) {
        if id != self.top && self.layers.get(&id).is_some_and(|layer| layer.blocks == 0) {
            self.layers.remove(&id);
        }
    }
}

impl Disk for Layered {
    const SLOTS: u32 = DISK_SLOTS;
    const SLOT_BYTES: u64 = DISK_SLOT_BYTES;
    // No flush: the disks end with their pod, so there is nothing to make durable.
    const FEATURE: u32 = VIRTIO_BLK_F_DISCARD;

    fn read(&self, offset: u64, mut into: Buffers) -> io::Result<()> {
        let (mut block, end) = (offset / BLOCK, (offset + into.len() as u64) / BLOCK);
        while block < end {
            let holder = self.holder(block);
            let run = (block..end).take_while(|&next| self.holder(next) == holder).count();
            let mut buffers = into.take(run * BLOCK as usize);
            match self.layers.get(&holder) {
                Some(layer) => buffers.read_all_at(&layer.file, block * BLOCK)?,
                None => buffers.zero(),
            }
            block += run as u64;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, from: &mut Buffers) -> io::Result<()> {
        if self.layers[&self.top].blocks * BLOCK > self.limit {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let blocks = offset / BLOCK..(offset + from.len() as u64) / BLOCK;
        from.write_all_at(&self.layers[&self.top].file, offset)?;
        self.assign(blocks, self.top);
        Ok(())
    }

    fn discard(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&self.layers[&self.top].file, punch, offset as i64, bytes as i64)?;
        self.assign(offset / BLOCK..(offset + bytes) / BLOCK, NONE);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Straddles two pages of the map.
    const FIRST: u64 = BLOCKS_PER_PAGE - 100;
    const BLOCKS: usize = 200;

    /// A disk, and the byte that fills each of its blocks.
    struct Modelled(Layered, [u8; BLOCKS]);

    impl Modelled {
        /// What `fork()` and a thaw do.
        fn fork(&mut self) -> Self {
            let disk = &mut self.0;
            disk.seal(File::open(format!("/proc/self/fd/{}", disk.layers[&disk.top].file.as_raw_fd())).unwrap());
            let copy = |layer: &Layer| Layer { file: layer.file.try_clone().unwrap(), ..*layer };
            let layers = disk.layers.iter().map(|(id, layer)| (*id, copy(layer))).collect();
            let mut clone = Layered { layers, map: disk.map.clone(), ..*disk };
            for disk in [disk, &mut clone] {
                disk.push(tempfile::tempfile().unwrap(), u64::MAX).unwrap();
                disk.compact().unwrap();
                assert!(disk.layers.len() <= MAX_LAYERS);
            }
            Self(clone, self.1)
        }

        fn check(&self) {
            let mut bytes = vec![0xff; BLOCKS * BLOCK as usize];
            self.0.read(FIRST * BLOCK, bytes.as_mut_slice().into()).unwrap();
            for (block, expected) in bytes.chunks(BLOCK as usize).zip(self.1) {
                assert!(block == [expected; BLOCK as usize]);
            }
            let mut described = [0; BLOCKS];
            for (range, holder) in self.0.describe() {
                let file = File::open(format!("/proc/self/fd/{}", holder.fd)).unwrap();
                for offset in range.step_by(BLOCK as usize) {
                    file.read_exact_at(&mut described[(offset / BLOCK - FIRST) as usize..][..1], offset).unwrap();
                }
            }
            assert_eq!(described, self.1);
        }
    }

    #[test]
    fn v3_a_top_layer_stops_at_its_limit_until_blocks_are_discarded() {
        let mut disk = Layered::new(tempfile::tempfile().unwrap(), false).unwrap();
        disk.push(tempfile::tempfile().unwrap(), BLOCK).unwrap();
        let write = |disk: &mut Layered, block| disk.write(block * BLOCK, &mut [1; 4096].as_mut_slice().into()).is_ok();
        assert_eq!([0, 1, 2].map(|block| write(&mut disk, block)), [true, true, false]);
        disk.discard(0, BLOCK).unwrap();
        assert!(write(&mut disk, 2));
    }

    #[test]
    fn every_relative_reads_only_its_own_history() {
        let mut rng = fastrand::Rng::with_seed(7);
        let base = tempfile::tempfile().unwrap();
        base.write_all_at(&[1; BLOCK as usize], FIRST * BLOCK).unwrap();
        let mut family = vec![Modelled(Layered::new(base, true).unwrap(), std::array::from_fn(|n| u8::from(n == 0)))];
        let mut most_layers = 0;
        for _ in 0..3000 {
            let member = rng.usize(..family.len());
            let (disk, first, count) = (&mut family[member], rng.usize(..BLOCKS - 4), rng.usize(1..=4));
            let (offset, bytes) = ((FIRST + first as u64) * BLOCK, count * BLOCK as usize);
            match rng.u8(..10) {
                0..4 => {
                    let clone = disk.fork();
                    most_layers = most_layers.max(clone.0.layers.len());
                    family.push(clone);
                }
                4 => {
                    disk.0.discard(offset, bytes as u64).unwrap();
                    disk.1[first..first + count].fill(0);
                }
                _ => {
                    let byte = rng.u8(1..);
                    disk.0.write(offset, &mut vec![byte; bytes].as_mut_slice().into()).unwrap();
                    disk.1[first..first + count].fill(byte);
                }
            }
            if family.len() > 4 {
                family.swap_remove(rng.usize(..family.len())).check();
            }
        }
        family.iter().for_each(Modelled::check);
        assert_eq!(most_layers, MAX_LAYERS);
    }
}
