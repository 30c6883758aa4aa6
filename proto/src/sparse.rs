//! Sorted, disjoint ranges of bytes, such as the data of a sparse file.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

/// Where a file has no hole, widened to multiples of `unit`.
pub fn data_ranges(file: impl AsFd, unit: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    loop {
        let start = match lseek(&file, end as i64, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(ranges),
            found => found?,
        };
        end = (lseek(&file, start, Whence::SeekHole)? as u64).next_multiple_of(unit);
        append(&mut ranges, start as u64 / unit * unit..end);
    }
}

/// Adds a range that lies behind the others.
pub fn append(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}
