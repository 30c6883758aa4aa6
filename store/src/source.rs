//! What a part is made from.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::Part;

pub trait Source: Sync {
    /// Fills the buffer.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

pub struct Contents<'a> {
    pub source: &'a dyn Source,
    pub bytes: u64,
    /// The sorted, disjoint ranges that may hold other bytes than zeros. No page outside them is read.
    pub data: &'a [Range<u64>],
    pub like: Option<Like<'a>>,
}

/// A part of an earlier snapshot, whose chunks can be shared without being read.
pub struct Like<'a> {
    pub part: &'a Part,
    /// The sorted, disjoint ranges in which the bytes equal that part's.
    pub unchanged: &'a [Range<u64>],
}

impl Source for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl Source for [u8] {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

impl Source for Vec<u8> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self[..].read_at(buffer, offset)
    }
}

/// A slice itself cannot be a `dyn Source`.
impl<S: Source + ?Sized> Source for &S {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        S::read_at(self, buffer, offset)
    }
}
