//! Which pages of a new part stay in an earlier snapshot's chunks, and which are read together into a new one.
//!
//! Ranges here count pages, and lists of them are sorted and disjoint.

use std::mem;
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::chunk::{Chunk, MAX_PAGES};
use crate::part::{self, Extent, Use};
use crate::{Contents, Like, PAGE};

/// A chunk is kept while one in this many of its pages is live. This bounds what a restore reads in vain.
pub const MAX_AMPLIFICATION: u64 = 5;

pub type Pages = Vec<Range<u64>>;

pub struct Plan {
    pub kept: Vec<Use>,
    /// Each fits in a chunk.
    pub batches: Vec<Pages>,
}

impl Plan {
    /// `hold` is asked for each chunk that is worth keeping, and says whether it could be had.
    pub fn new(contents: &Contents, hold: impl Fn(Chunk) -> Result<bool>) -> Result<Self> {
        ensure!(contents.bytes <= part::MAX_BYTES, "it is longer than 1 TiB");
        let data = join(clip(contents.data, contents.bytes)?.map(|data| data.start / PAGE..data.end.div_ceil(PAGE)));
        let Some(like) = &contents.like else { return Ok(Self { kept: Vec::new(), batches: batches(&data) }) };

        let unchanged = unchanged(like, contents.bytes)?;
        let mut fresh = subtract(&data, &unchanged);
        let same = subtract(&data, &fresh);
        let live = like.part.extents.iter();
        let live = live.flat_map(|extent| within(&same, extent.range()).map(|pages| extent.narrow(pages)));
        let mut kept = Vec::new();
        for (chunk, extents) in like.part.uses(live) {
            let pages: u64 = extents.iter().map(|extent| u64::from(extent.pages)).sum();
            if pages * MAX_AMPLIFICATION >= chunk.pages.into() && hold(chunk)? {
                kept.push((chunk, extents));
            } else {
                fresh.extend(extents.iter().map(Extent::range));
            }
        }
        fresh.sort_by_key(|pages| pages.start);
        Ok(Self { kept, batches: batches(&join(fresh)) })
    }
}

/// Checks a caller's ranges of bytes, and cuts them off at `end`.
fn clip(ranges: &[Range<u64>], end: u64) -> Result<impl Iterator<Item = Range<u64>>> {
    ensure!(ranges.iter().flat_map(|range| [range.start, range.end]).is_sorted(), "its ranges are out of order");
    Ok(within(ranges, 0..end).filter(|range| !range.is_empty()))
}

/// The pages that are unchanged as a whole. A short last page is so only if it is as short in both parts.
fn unchanged(like: &Like, bytes: u64) -> Result<Pages> {
    let end = |end: u64| if end == bytes && end == like.part.bytes { end.div_ceil(PAGE) } else { end / PAGE };
    Ok(join(clip(like.unchanged, bytes.min(like.part.bytes))?.map(|same| same.start.div_ceil(PAGE)..end(same.end))))
}

/// Makes one of ranges that touch, and drops empty ones.
fn join(sorted: impl IntoIterator<Item = Range<u64>>) -> Pages {
    let mut joined = Pages::new();
    for range in sorted.into_iter().filter(|range| !range.is_empty()) {
        match joined.last_mut() {
            Some(last) if last.end >= range.start => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

fn within(ranges: &[Range<u64>], Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let rest = &ranges[ranges.partition_point(|range| range.end <= start)..];
    rest.iter().take_while(move |range| range.start < end).map(move |range| range.start.max(start)..range.end.min(end))
}

fn subtract(ranges: &[Range<u64>], others: &[Range<u64>]) -> Pages {
    let mut rest = Pages::new();
    for range in ranges {
        let mut start = range.start;
        for other in within(others, range.clone()) {
            rest.push(start..other.start);
            start = other.end;
        }
        rest.push(start..range.end);
    }
    join(rest)
}

/// A full aligned window is a batch by itself, so equal data makes equal chunks whatever lies around it.
fn batches(pages: &[Range<u64>]) -> Vec<Pages> {
    let mut pieces = Pages::new();
    for range in pages {
        let windows = range.start / MAX_PAGES..range.end.div_ceil(MAX_PAGES);
        pieces.extend(windows.map(|at| range.start.max(at * MAX_PAGES)..range.end.min((at + 1) * MAX_PAGES)));
    }
    let (mut batches, mut open, mut room) = (Vec::new(), Pages::new(), MAX_PAGES);
    for window in pieces.chunk_by(|a, b| a.start / MAX_PAGES == b.start / MAX_PAGES) {
        let pages: u64 = window.iter().map(|piece| piece.end - piece.start).sum();
        if pages == MAX_PAGES {
            batches.push(window.to_vec());
            continue;
        }
        if pages > room {
            batches.push(mem::take(&mut open));
            room = MAX_PAGES;
        }
        open.extend_from_slice(window);
        room -= pages;
    }
    batches.extend((!open.is_empty()).then_some(open));
    batches
}
