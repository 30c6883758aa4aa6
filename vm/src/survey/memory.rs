//! Guest RAM, compared by its page frames.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use tiffin_proto::monitor::Layout;
use tiffin_proto::sparse::append;
use tiffin_store::{PAGE, Source};

use super::{Comparison, open};

/// How many entries of the page map are read at once.
const WINDOW: usize = 8192;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const FRAME: u64 = (1 << 55) - 1;

pub struct Memory {
    /// `process_vm_readv` would pin the pages, and for that give the process its own copy of each.
    contents: File,
    page_map: File,
    address: u64,
    bytes: u64,
    mapped: Vec<Range<u64>>,
}

/// Where a page's bytes are: a frame, a slot of swap space, or [`LOADED`].
type Place = u64;

/// It is as it was loaded: the file's, or zeros where no file is mapped.
const LOADED: Place = 0;

impl Memory {
    pub(super) fn open(process: &File, layout: &Layout) -> Result<Self> {
        let (address, bytes) = (layout.memory_address, layout.size.memory);
        address.checked_add(bytes).context("the monitor's memory has no address")?;
        let (contents, page_map) = (open(process, "mem")?, open(process, "pagemap")?);
        Ok(Self { contents, page_map, address, bytes, mapped: layout.mapped.clone() })
    }

    pub fn compare(&self, earlier: Option<&Self>) -> Result<Comparison> {
        let (mut found, mut mapped) = (Comparison::default(), self.mapped.iter().peekable());
        for start in (0..self.bytes).step_by(WINDOW * PAGE as usize) {
            let now = self.places(start)?;
            let (before, again) = match earlier {
                // The kernel moves pages, and may put one of the other's into a frame that this one has just left.
                Some(earlier) => (earlier.places(start)?, self.places(start)?),
                None => (vec![LOADED; now.len()], now.clone()),
            };
            for ((index, &place), offset) in now.iter().enumerate().zip((start..self.bytes).step_by(PAGE as usize)) {
                while mapped.next_if(|range| range.end <= offset).is_some() {}
                if place != LOADED || mapped.peek().is_some_and(|range| range.contains(&offset)) {
                    append(&mut found.data, offset..offset + PAGE);
                    // Without CAP_SYS_ADMIN, every frame shows as zero.
                    let is_known = place == LOADED || place & FRAME != 0;
                    if is_known && place == before[index] && place == again[index] {
                        append(&mut found.unchanged, offset..offset + PAGE);
                    }
                }
            }
        }
        Ok(found)
    }

    /// Of the window of pages from `start` on.
    fn places(&self, start: u64) -> Result<Vec<Place>> {
        let mut entries = vec![[0; size_of::<u64>()]; WINDOW.min((self.bytes.saturating_sub(start) / PAGE) as usize)];
        let position = (self.address + start) / PAGE * size_of::<u64>() as u64;
        self.page_map.read_exact_at(entries.as_flattened_mut(), position).context("cannot read the page map")?;
        let place = |entry: u64| match entry & (PRESENT | SWAPPED) {
            kind if kind == 0 || entry & OF_A_FILE != 0 => LOADED,
            kind => kind | entry & FRAME,
        };
        let mut places = Vec::from_iter(entries.into_iter().map(u64::from_ne_bytes).map(place));
        // RAM that an earlier state did not have yet was never written.
        places.resize(WINDOW, LOADED);
        Ok(places)
    }
}

impl Source for Memory {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.contents.read_exact_at(buffer, self.address + offset)
    }
}
