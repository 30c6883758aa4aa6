//! A part: a sparse string of bytes, whose other pages lie in chunks.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::PAGE;
use crate::chunk::{self, Chunk};

pub const MAX_BYTES: u64 = 1 << 40;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub(crate) bytes: u64,
    pub(crate) chunks: Vec<Chunk>,
    /// Sorted and disjoint.
    pub(crate) extents: Vec<Extent>,
}

/// `pages` pages of a part from page `start` on are those of one of its chunks from `page` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u32, u16, u32, u16)", into = "(u32, u16, u32, u16)")]
pub struct Extent {
    pub start: u32,
    pub pages: u16,
    pub chunk: u32,
    pub page: u16,
}

/// A chunk, and where a part uses it. The extents' `chunk` means nothing here.
pub type Use = (Chunk, Vec<Extent>);

impl Part {
    pub(crate) fn new(bytes: u64, mut uses: Vec<Use>) -> Self {
        // The order of the chunks is then the same whichever thread was first, and is the order to read them in.
        uses.sort_by_key(|(_, extents)| extents.first().map(|extent| extent.start));
        let mut part = Self { bytes, chunks: Vec::new(), extents: Vec::new() };
        let mut indexes = HashMap::new();
        for (chunk, extents) in uses {
            let chunk = *indexes.entry(chunk).or_insert_with(|| {
                part.chunks.push(chunk);
                part.chunks.len() as u32 - 1
            });
            part.extents.extend(extents.into_iter().map(|extent| Extent { chunk, ..extent }));
        }
        part.extents.sort_by_key(|extent| extent.start);
        part
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The bytes outside its holes, in order.
    pub fn data(&self) -> impl Iterator<Item = Range<u64>> {
        self.extents.iter().map(|extent| self.bytes_of(extent))
    }

    pub fn data_bytes(&self) -> u64 {
        self.data().map(|bytes| bytes.end - bytes.start).sum()
    }

    pub(crate) fn bytes_of(&self, extent: &Extent) -> Range<u64> {
        let pages = extent.range();
        pages.start * PAGE..self.bytes.min(pages.end * PAGE)
    }

    /// Groups extents of this part, or pieces of them, by chunk.
    pub(crate) fn uses(&self, extents: impl IntoIterator<Item = Extent>) -> Vec<Use> {
        let mut uses: Vec<Use> = self.chunks.iter().map(|&chunk| (chunk, Vec::new())).collect();
        for extent in extents {
            uses[extent.chunk as usize].1.push(extent);
        }
        uses
    }

    /// All other code relies on what this checks.
    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(self.bytes <= MAX_BYTES, "it is longer than 1 TiB");
        let mut hashes = HashSet::new();
        for chunk in &self.chunks {
            ensure!((1..=chunk::MAX_PAGES).contains(&chunk.pages.into()), "{chunk} claims {} pages", chunk.pages);
            ensure!(hashes.insert(chunk.hash), "it lists {chunk} twice");
        }
        let mut used = vec![false; self.chunks.len()];
        let mut end = 0;
        for (index, extent) in self.extents.iter().enumerate() {
            let chunk =
                self.chunks.get(extent.chunk as usize).with_context(|| format!("extent {index} has no chunk"))?;
            ensure!(extent.pages > 0, "extent {index} is empty");
            ensure!(chunk::span(extent.page, extent.pages).end <= chunk.bytes(), "extent {index} leaves its chunk");
            ensure!(extent.range().start >= end, "extent {index} starts before the end of the one before");
            end = extent.range().end;
            ensure!(end <= self.bytes.div_ceil(PAGE), "extent {index} leaves the part");
            used[extent.chunk as usize] = true;
        }
        ensure!(!used.contains(&false), "it lists a chunk that it does not use");
        Ok(())
    }
}

impl Extent {
    /// Its pages in the part.
    pub fn range(&self) -> Range<u64> {
        self.start.into()..u64::from(self.start) + u64::from(self.pages)
    }

    /// The piece of it that covers these of its pages.
    pub fn narrow(self, to: Range<u64>) -> Self {
        let skipped = (to.start - u64::from(self.start)) as u16;
        Self { start: to.start as u32, pages: (to.end - to.start) as u16, page: self.page + skipped, ..self }
    }
}

impl From<(u32, u16, u32, u16)> for Extent {
    fn from((start, pages, chunk, page): (u32, u16, u32, u16)) -> Self {
        Self { start, pages, chunk, page }
    }
}

impl From<Extent> for (u32, u16, u32, u16) {
    fn from(Extent { start, pages, chunk, page }: Extent) -> Self {
        (start, pages, chunk, page)
    }
}
