//! A writable disk: sparse files, of which only the top one is written.
//!
//! A block lies at its own offset in whichever layer wrote it last. The map that says which one is
//! ordinary memory, so `fork()` freezes it, and a read costs the same at any depth.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use nix::fcntl::{FallocateFlags, fallocate};
use tiffin_proto::monitor::{DISK_SLOT_BYTES, DISK_SLOTS};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_DISCARD;

use super::{BLOCK, Disk};
use crate::virtio::Buffers;

type LayerId = u16;

/// Holds every block that no other layer does.
const BASE: LayerId = 0;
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
    /// How many blocks it holds. Not counted for the base.
    blocks: u64,
}

impl Layered {
    /// Until the first [`Self::push`], writes go to `base`.
    pub fn new(base: File) -> Self {
        let layers = [(BASE, Layer { file: base, blocks: 0 })].into();
        Self { layers, top: BASE, limit: DISK_SLOT_BYTES, map: BTreeMap::new() }
    }

    /// Swaps the top layer's file for the same one, opened read-only.
    pub fn seal(&mut self, read_only: File) {
        self.layers.entry(self.top).and_modify(|top| top.file = read_only);
        let sealed = std::mem::replace(&mut self.top, BASE);
        self.close_if_unused(sealed);
    }

    /// Puts an empty file on top of a sealed disk.
    pub fn push(&mut self, file: File, limit: u64) -> Result<()> {
        self.limit = limit;
        self.top =
            (1..=LayerId::MAX).find(|id| !self.layers.contains_key(id)).context("the disk has too many layers")?;
        self.layers.insert(self.top, Layer { file, blocks: 0 });
        Ok(())
    }

    pub fn is_one_file(&self) -> bool {
        self.layers.len() == 1
    }

    /// Copies the smallest sealed layer into the top one if there are too many.
    pub fn compact(&mut self) -> io::Result<()> {
        let sealed = self.layers.iter().filter(|(id, _)| ![BASE, self.top].contains(id));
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
        self.map.get(&(block / BLOCKS_PER_PAGE)).map_or(BASE, |page| page[(block % BLOCKS_PER_PAGE) as usize])
    }

    fn assign(&mut self, blocks: Range<u64>, holder: LayerId) {
        for block in blocks {
            let before = self.holder(block);
            if before == holder {
                continue;
            }
            let page = self.map.entry(block / BLOCKS_PER_PAGE).or_insert_with(|| Box::new([BASE; _]));
            page[(block % BLOCKS_PER_PAGE) as usize] = holder;
            self.layers.entry(holder).and_modify(|layer| layer.blocks += u64::from(holder != BASE));
            self.layers.entry(before).and_modify(|layer| layer.blocks -= u64::from(before != BASE));
            self.close_if_unused(before);
        }
    }

    /// Sealed files have no names, so the last VM to close one frees its space.
    fn close_if_unused(&mut self, id: LayerId) {
        if id != BASE && id != self.top && self.layers[&id].blocks == 0 {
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
            into.take(run * BLOCK as usize).read_all_at(&self.layers[&holder].file, block * BLOCK)?;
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
        self.assign(offset / BLOCK..(offset + bytes) / BLOCK, BASE);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    /// Straddles two pages of the map.
    const FIRST: u64 = BLOCKS_PER_PAGE - 100;
    const BLOCKS: usize = 200;

    /// A disk, and the byte that fills each of its blocks; `None` after a discard.
    struct Modelled(Layered, [Option<u8>; BLOCKS]);

    impl Modelled {
        /// What `fork()` and a thaw do.
        fn fork(&mut self) -> Self {
            let disk = &mut self.0;
            disk.seal(File::open(format!("/proc/self/fd/{}", disk.layers[&disk.top].file.as_raw_fd())).unwrap());
            let copy = |layer: &Layer| Layer { file: layer.file.try_clone().unwrap(), blocks: layer.blocks };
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
                assert!(expected.is_none_or(|byte| block == [byte; BLOCK as usize]));
            }
        }
    }

    #[test]
    fn v3_a_top_layer_stops_at_its_limit_until_blocks_are_discarded() {
        let mut disk = Layered::new(tempfile::tempfile().unwrap());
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
        base.set_len(1 << 30).unwrap();
        let mut family = vec![Modelled(Layered::new(base), [Some(0); BLOCKS])];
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
                    disk.1[first..first + count].fill(None);
                }
                _ => {
                    let byte = rng.u8(1..);
                    disk.0.write(offset, &mut vec![byte; bytes].as_mut_slice().into()).unwrap();
                    disk.1[first..first + count].fill(Some(byte));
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
