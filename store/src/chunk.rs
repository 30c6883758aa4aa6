//! A chunk: up to 1 MiB of pages, named by their hash.

use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::PAGE;

pub const MAX_PAGES: u64 = 256;
pub const MAX_BYTES: usize = (MAX_PAGES * PAGE) as usize;

const SAMPLE_EVERY: usize = 128 << 10;

/// The magic, the codec, the cipher (none) and two spare bytes.
type Header = [u8; 8];
const RAW: &Header = b"TFCK\0\0\0\0";
const LZ4: &Header = b"TFCK\x01\0\0\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk {
    #[serde(with = "serde_bytes")]
    pub hash: [u8; 32],
    pub pages: u16,
}

impl Chunk {
    pub fn of(plain: &[u8]) -> Self {
        Self { hash: blake3::hash(plain).into(), pages: (plain.len() as u64 / PAGE) as u16 }
    }

    /// Its name as a file, and in an archive.
    pub fn name(&self) -> impl std::ops::Deref<Target = str> + use<> {
        blake3::Hash::from(self.hash).to_hex()
    }

    pub fn bytes(&self) -> usize {
        usize::from(self.pages) * PAGE as usize
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "chunk {}", &*self.name())
    }
}

/// Where some pages lie among a chunk's plain bytes.
pub fn span(page: u16, pages: u16) -> Range<usize> {
    let start = usize::from(page) * PAGE as usize;
    start..start + usize::from(pages) * PAGE as usize
}

pub struct Encoder(Vec<u8>);

impl Encoder {
    pub fn new() -> Self {
        Self(vec![0; lz4_flex::block::get_maximum_output_size(MAX_BYTES)])
    }

    /// The header and the payload. Pages that hardly shrink stay raw, which is faster to read.
    pub fn encode<'a>(&'a mut self, plain: &'a [u8]) -> [&'a [u8]; 2] {
        // Samples spare most of the work on data that is compressed or random already.
        let is_promising = plain.chunks(SAMPLE_EVERY).any(|span| self.shrink(&span[..PAGE as usize]).is_some());
        match is_promising.then(|| self.shrink(plain)).flatten() {
            Some(length) => [LZ4, &self.0[..length]],
            None => [RAW, plain],
        }
    }

    fn shrink(&mut self, plain: &[u8]) -> Option<usize> {
        let length = lz4_flex::block::compress_into(plain, &mut self.0).ok()?;
        (length < plain.len() - plain.len() / 16).then_some(length)
    }
}

pub struct Decoder {
    stored: Vec<u8>,
    plain: Vec<u8>,
}

pub struct Verified<'a> {
    /// The header and the payload.
    pub stored: [&'a [u8]; 2],
    pub plain: &'a [u8],
}

impl Decoder {
    pub fn new() -> Self {
        // One byte more shows a file that is too long.
        Self { stored: vec![0; size_of::<Header>() + MAX_BYTES + 1], plain: vec![0; MAX_BYTES] }
    }

    pub fn read(&mut self, chunk: Chunk, from: impl Read) -> Result<Verified<'_>> {
        let length = fill(&mut self.stored, from)?;
        let (header, payload) = self.stored[..length].split_first_chunk().context("it is cut short")?;
        ensure!(payload.len() <= chunk.bytes(), "it is too long");
        let plain = match header {
            RAW => payload,
            LZ4 => {
                let length = lz4_flex::block::decompress_into(payload, &mut self.plain[..chunk.bytes()])?;
                &self.plain[..length]
            }
            _ => bail!("its header is unknown"),
        };
        ensure!(plain.len() == chunk.bytes(), "it is cut short");
        ensure!(Chunk::of(plain) == chunk, "its contents do not match its hash");
        Ok(Verified { stored: [header, payload], plain })
    }
}

/// Reads to the end of either, in as few calls as can be.
fn fill(buffer: &mut [u8], mut from: impl Read) -> io::Result<usize> {
    let mut length = 0;
    loop {
        match from.read(&mut buffer[length..]) {
            Ok(0) => return Ok(length),
            Ok(more) => length += more,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
