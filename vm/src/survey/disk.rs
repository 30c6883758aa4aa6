//! A writable disk, compared by the sealed layers that hold its blocks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tiffin_proto::monitor::{DISK_SLOT_BYTES, Holder};
use tiffin_proto::sparse::append;
use tiffin_store::{PAGE, Source};

use super::{Comparison, open};

/// Far more than a monitor keeps.
const MAX_LAYERS: usize = 64;

pub struct Disk(Vec<(Range<u64>, Arc<Layer>)>);

struct Layer {
    file: File,
    /// An open file keeps its numbers to itself.
    inode: (u64, u64),
    is_loaded: bool,
}

impl Disk {
    pub(super) fn open(process: &File, runs: Vec<(Range<u64>, Holder)>) -> Result<Self> {
        let (mut layers, mut end) = (HashMap::new(), 0);
        let runs = runs.into_iter().map(|(range, Holder { fd, is_loaded })| {
            let is_aligned = range.start.is_multiple_of(PAGE) && range.end.is_multiple_of(PAGE);
            let is_in_order = end <= range.start && range.start < range.end && range.end <= DISK_SLOT_BYTES;
            ensure!(is_aligned && is_in_order && layers.len() <= MAX_LAYERS, "the monitor's disk is out of order");
            end = range.end;
            if let Entry::Vacant(entry) = layers.entry(fd) {
                let file = open(process, &format!("fd/{fd}"))?;
                let inode = file.metadata().map(|it| (it.dev(), it.ino()))?;
                entry.insert(Arc::new(Layer { file, inode, is_loaded }));
            }
            Ok((range, layers[&fd].clone()))
        });
        runs.collect::<Result<_>>().map(Self)
    }

    pub fn compare(&self, earlier: Option<&Self>) -> Comparison {
        let mut found = Comparison::default();
        for (range, layer) in &self.0 {
            append(&mut found.data, range.clone());
            match earlier {
                None if layer.is_loaded => append(&mut found.unchanged, range.clone()),
                None => {}
                Some(earlier) => earlier
                    .within(range.clone())
                    .filter(|(_, old)| old.inode == layer.inode)
                    .for_each(|(both, _)| append(&mut found.unchanged, both)),
            }
        }
        found
    }

    /// The runs, cut to `range`.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Layer)> {
        let runs = self.0[self.0.partition_point(|(run, _)| run.end <= range.start)..].iter();
        let cut = runs.map(move |(run, layer)| (run.start.max(range.start)..run.end.min(range.end), &**layer));
        cut.take_while(|(run, _)| !run.is_empty())
    }
}

impl Source for Disk {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        for (run, layer) in self.within(offset..offset + buffer.len() as u64) {
            let (start, end) = ((run.start - offset) as usize, (run.end - offset) as usize);
            buffer[done..start].fill(0);
            layer.file.read_exact_at(&mut buffer[start..end], run.start)?;
            done = end;
        }
        buffer[done..].fill(0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn s6_a_block_is_unchanged_only_while_the_same_layer_holds_it() {
        let (mut rng, process) = (fastrand::Rng::with_seed(1), File::open("/proc/self").unwrap());
        let layers = [1, 2].map(|byte| {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(&[byte; 16 * PAGE as usize], 0).map(|()| file).unwrap()
        });
        let block = |number: usize| number as u64 * PAGE..(number as u64 + 1) * PAGE;
        for _ in 0..50 {
            let [old, new] = [(); 2].map(|()| [(); 16].map(|()| rng.u8(..3)));
            let [earlier, disk] = [old, new].map(|bytes| {
                let holder = |byte: u8| Holder { fd: layers[usize::from(byte) - 1].as_raw_fd(), is_loaded: false };
                let runs = (0..16).filter(|&n| bytes[n] > 0).map(|n| (block(n), holder(bytes[n])));
                Disk::open(&process, runs.collect()).unwrap()
            });
            let mut expected = Comparison::default();
            (0..16).filter(|&n| new[n] > 0).for_each(|n| append(&mut expected.data, block(n)));
            (0..16).filter(|&n| new[n] > 0 && new[n] == old[n]).for_each(|n| append(&mut expected.unchanged, block(n)));
            assert_eq!(disk.compare(Some(&earlier)), expected);
            let mut bytes = [9; 16 * PAGE as usize];
            disk.read_at(&mut bytes, 0).unwrap();
            assert!(bytes.chunks(PAGE as usize).zip(new).all(|(page, byte)| page == [byte; PAGE as usize]));
        }
    }
}
