//! A snapshot that is being written.

mod scratch;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};

use self::scratch::Scratch;
use crate::chunk::{self, Chunk, Decoder, Encoder};
use crate::manifest::Manifest;
use crate::namespace::Namespace;
use crate::part::{Extent, Use};
use crate::plan::Plan;
use crate::{Contents, Description, PAGE, Part, Snapshot, Source, parallel};

/// The source and its neighbours run on meanwhile, and need cores too.
const MAX_THREADS: usize = 8;

/// Dropping it leaves nothing.
pub struct Draft {
    scratch: Scratch,
    cancelled: Arc<AtomicBool>,
    pub(crate) parts: BTreeMap<String, Part>,
    /// A part has failed, and may have left a chunk half written.
    spoilt: bool,
}

impl Draft {
    pub(crate) fn new(namespace: Namespace, cancelled: Arc<AtomicBool>) -> Result<Self> {
        Ok(Self { scratch: Scratch::new(namespace)?, cancelled, parts: BTreeMap::new(), spoilt: false })
    }

    /// After an error the draft cannot be committed.
    pub fn add(&mut self, name: &str, contents: Contents) -> Result<()> {
        let part = self.store(name, &contents).with_context(|| format!("storing part {name:?}"));
        self.spoilt |= part.is_err();
        self.parts.insert(name.into(), part.map_err(|error| self.scratch.namespace.account().explain(error))?);
        Ok(())
    }

    /// The snapshot is durable when this returns.
    pub fn commit(self, id: &str, description: Description) -> Result<Snapshot> {
        let Self { scratch, cancelled, parts, spoilt } = self;
        ensure!(!spoilt, "snapshot {id:?} lacks a part that could not be stored");
        let namespace = scratch.namespace.clone();
        let manifest = Manifest { id: id.into(), added_bytes: scratch.added_bytes(), description, parts };
        let file = manifest.encode()?;
        let directory = scratch.publish(id, &file, &cancelled).map_err(|error| namespace.account().explain(error))?;
        Ok(Snapshot::new(namespace, directory, manifest, &file))
    }

    /// Takes in a verified chunk of an archive. The pool's copy is shared only if it is sound too.
    pub(crate) fn receive(&self, chunk: Chunk, stored: [&[u8]; 2], decoder: &mut Decoder) -> Result<()> {
        carry_on(&self.cancelled)?;
        if self.scratch.share(chunk) && self.scratch.keep_if_sound(chunk, decoder)? {
            return Ok(());
        }
        self.scratch.write(chunk, || stored)
    }

    fn store(&self, name: &str, contents: &Contents) -> Result<Part> {
        ensure!(!self.parts.contains_key(name), "the snapshot has it already");
        let hold = |chunk| carry_on(&self.cancelled).map(|()| self.scratch.share(chunk));
        let Plan { mut kept, batches } = Plan::new(contents, hold)?;
        let (source, bytes) = (contents.source, contents.bytes);
        let buffers = || (vec![0; chunk::MAX_BYTES], Encoder::new());
        let fresh = parallel::map(MAX_THREADS.min(*parallel::CORES), &batches, buffers, |(buffer, encoder), batch| {
            carry_on(&self.cancelled)?;
            let (plain, extents) = gather(source, bytes, batch, buffer)?;
            if plain.is_empty() {
                return Ok(None::<Use>);
            }
            let chunk = Chunk::of(plain);
            if !self.scratch.share(chunk) {
                self.scratch.write(chunk, || encoder.encode(plain))?;
            }
            Ok(Some((chunk, extents)))
        })?;
        kept.extend(fresh.into_iter().flatten());
        Ok(Part::new(bytes, kept))
    }
}

pub fn carry_on(cancelled: &AtomicBool) -> Result<()> {
    ensure!(!cancelled.load(Relaxed), "it was cancelled");
    Ok(())
}

/// Reads pages of a source of `bytes` bytes, and packs those that are not zeros.
fn gather<'a>(
    source: &dyn Source,
    bytes: u64,
    batch: &[Range<u64>],
    buffer: &'a mut [u8],
) -> Result<(&'a [u8], Vec<Extent>)> {
    static ZEROS: [u8; PAGE as usize] = [0; _];
    let mut extents = Vec::<Extent>::new();
    let mut packed = 0;
    for pages in batch {
        let (first, offset) = (packed, pages.start * PAGE);
        let room = &mut buffer[chunk::span(first, (pages.end - pages.start) as u16)];
        let (data, padding) = room.split_at_mut((bytes.min(pages.end * PAGE) - offset) as usize);
        source.read_at(data, offset).with_context(|| format!("reading its source at {offset:#x}"))?;
        padding.fill(0);
        for (page, read) in pages.clone().zip(first..) {
            if buffer[chunk::span(read, 1)] == ZEROS {
                continue;
            }
            if read != packed {
                buffer.copy_within(chunk::span(read, 1), chunk::span(packed, 1).start);
            }
            match extents.last_mut() {
                Some(last) if last.range().end == page => last.pages += 1,
                _ => extents.push(Extent { start: page as u32, pages: 1, chunk: 0, page: packed }),
            }
            packed += 1;
        }
    }
    Ok((&buffer[chunk::span(0, packed)], extents))
}
