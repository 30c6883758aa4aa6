//! Reads any bytes of a snapshot's parts, and verifies only the chunks that hold them.

use std::collections::VecDeque;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, openat};

use crate::chunk::{self, Chunk, Decoder};
use crate::manifest::{self, Manifest};
use crate::{PAGE, Part};

/// A guest that wakes goes back and forth between a few dozen chunks.
const CHUNKS_KEPT: usize = 64;

/// It needs no [`Store`](crate::Store), so it can be in another process.
pub struct Reader {
    directory: File,
    id: String,
    parts: Vec<(String, Part)>,
    decoder: Option<Decoder>,
    /// The last used first.
    kept: VecDeque<(Chunk, Vec<u8>)>,
}

impl Reader {
    /// Takes what [`Snapshot::pin`](crate::Snapshot::pin) gives.
    pub fn open(directory: File) -> Result<Self> {
        let file = open(&directory, manifest::NAME).context("opening the snapshot's manifest")?;
        let (Manifest { id, parts, .. }, _) = Manifest::read(file, "the snapshot")?;
        Ok(Self { directory, id, parts: parts.into_iter().collect(), decoder: None, kept: VecDeque::new() })
    }

    pub fn parts(&self) -> &[(String, Part)] {
        &self.parts
    }

    /// Fills the buffer from the part with this index. Beyond its end there are zeros.
    pub fn read_at(&mut self, part: usize, buffer: &mut [u8], offset: u64) -> Result<()> {
        ensure!(part < self.parts.len(), "snapshot {:?} has no part {part}", self.id);
        let (end, mut filled) = (offset.saturating_add(buffer.len() as u64), 0);
        let first = self.parts[part].1.extents.partition_point(|extent| extent.range().end * PAGE <= offset);
        for index in first.. {
            let part = &self.parts[part].1;
            let Some(&extent) = part.extents.get(index) else { break };
            let (held, chunk) = (part.bytes_of(&extent), part.chunks[extent.chunk as usize]);
            let (from, to) = (held.start.max(offset), held.end.min(end));
            if from >= to {
                break;
            }
            let pages = &self.plain(chunk)?[chunk::span(extent.page, extent.pages)];
            let target = (from - offset) as usize..(to - offset) as usize;
            buffer[filled..target.start].fill(0);
            filled = target.end;
            buffer[target].copy_from_slice(&pages[(from - held.start) as usize..(to - held.start) as usize]);
        }
        buffer[filled..].fill(0);
        Ok(())
    }

    /// Frees the memory that it holds for further reads.
    pub fn rest(&mut self) {
        (self.decoder, self.kept) = Default::default();
    }

    fn plain(&mut self, chunk: Chunk) -> Result<&[u8]> {
        let entry = match self.kept.iter().position(|(kept, _)| *kept == chunk).and_then(|at| self.kept.remove(at)) {
            Some(entry) => entry,
            None => {
                let decoder = self.decoder.get_or_insert_with(Decoder::new);
                let verified = open(&self.directory, &chunk.name()).and_then(|file| decoder.read(chunk, file));
                let verified = verified.with_context(|| format!("{chunk} of snapshot {:?} is damaged", self.id))?;
                let spare = if self.kept.len() < CHUNKS_KEPT { None } else { self.kept.pop_back() };
                let (_, mut plain) = spare.unwrap_or((chunk, Vec::new()));
                verified.plain.clone_into(&mut plain);
                (chunk, plain)
            }
        };
        self.kept.push_front(entry);
        Ok(&self.kept[0].1)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.directory.unlock();
    }
}

fn open(directory: &File, name: &str) -> Result<File> {
    Ok(openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}
