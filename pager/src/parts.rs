//! A file system of one directory, with a file for each part.

use std::ops::Range;

use fuse_backend_rs::abi::fuse_abi::*;
use nix::Result;
use nix::errno::Errno;
use tiffin_store::{PAGE, Part, Reader};
use vm_memory::ByteValued;

const FIRST_FILE: u64 = ROOT_ID + 1;
const FOR_EVER: u64 = u32::MAX as u64;
/// Shorter ones count as data, since whoever looks for holes pays two round trips for each.
const LEAST_HOLE: u64 = 2 << 20;

pub struct Parts {
    reader: Reader,
    /// Of each part.
    data: Vec<Vec<Range<u64>>>,
    reply: Vec<u8>,
}

impl Parts {
    pub fn new(reader: Reader) -> Self {
        Self { data: reader.parts().iter().map(|(_, part)| bridge(part.data())).collect(), reader, reply: Vec::new() }
    }

    pub fn rest(&mut self) {
        self.reader.rest();
    }

    /// Some requests have no answer. One that is refused as unknown, such as an open, the kernel stops sending.
    /// The outer error is damage.
    pub fn answer(&mut self, header: &InHeader, body: &[u8]) -> anyhow::Result<Option<Result<&[u8]>>> {
        let node = header.nodeid;
        let done = match Opcode::from(header.opcode) {
            Opcode::Forget | Opcode::BatchForget | Opcode::Interrupt => return Ok(None),
            Opcode::Init => decode(body).map(|offer| self.put(accept(offer))),
            Opcode::Lookup => self.look_up(body).map(|entry| self.put(entry)),
            Opcode::Getattr => {
                self.attributes(node).map(|attr| self.put(AttrOut { attr_valid: FOR_EVER, attr, ..Default::default() }))
            }
            Opcode::Lseek => decode(body).and_then(|seek| self.seek(node, seek)).map(|found| self.put(found)),
            Opcode::Read => Ok(self.read(node, decode(body)?)?),
            _ => Err(Errno::ENOSYS),
        };
        Ok(Some(done.map(|()| &self.reply[..])))
    }

    fn put(&mut self, value: impl ByteValued) {
        value.as_slice().clone_into(&mut self.reply);
    }

    fn part(&self, node: u64) -> Result<(usize, &Part)> {
        let index = node.wrapping_sub(FIRST_FILE) as usize;
        self.reader.parts().get(index).map(|(_, part)| (index, part)).ok_or(Errno::ENOENT)
    }

    fn look_up(&self, name: &[u8]) -> Result<EntryOut> {
        let index = self.reader.parts().iter().position(|(its, _)| Some(its.as_bytes()) == name.strip_suffix(b"\0"));
        let nodeid = FIRST_FILE + index.ok_or(Errno::ENOENT)? as u64;
        let attr = self.attributes(nodeid)?;
        Ok(EntryOut { nodeid, entry_valid: FOR_EVER, attr_valid: FOR_EVER, attr, ..Default::default() })
    }

    fn attributes(&self, ino: u64) -> Result<Attr> {
        let (mode, size) = match ino {
            ROOT_ID => (libc::S_IFDIR | 0o500, 0),
            _ => (libc::S_IFREG | 0o400, self.part(ino)?.1.bytes()),
        };
        Ok(Attr { ino, mode, size, nlink: 1, blksize: PAGE as u32, ..Default::default() })
    }

    fn seek(&self, node: u64, LseekIn { offset, whence, .. }: LseekIn) -> Result<LseekOut> {
        let (index, part) = self.part(node)?;
        let next = self.data[index].get(self.data[index].partition_point(|range| range.end <= offset));
        let found = match whence as i32 {
            libc::SEEK_DATA => next.map(|range| range.start.max(offset)),
            _ => Some(next.filter(|range| range.contains(&offset)).map_or(offset, |range| range.end)),
        };
        found.filter(|_| offset < part.bytes()).map(|offset| LseekOut { offset }).ok_or(Errno::ENXIO)
    }

    fn read(&mut self, node: u64, ReadIn { offset, size, .. }: ReadIn) -> anyhow::Result<()> {
        let (index, part) = self.part(node)?;
        self.reply.resize(part.bytes().saturating_sub(offset).min(size.into()) as usize, 0);
        self.reader.read_at(index, &mut self.reply, offset)
    }
}

fn accept(offer: InitIn) -> InitOut {
    InitOut {
        major: KERNEL_VERSION,
        minor: KERNEL_MINOR_VERSION,
        max_readahead: offer.max_readahead,
        flags: offer.flags & FsOptions::ASYNC_READ.bits() as u32,
        ..Default::default()
    }
}

pub fn decode<T: ByteValued + Default>(bytes: &[u8]) -> Result<T> {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(bytes.get(..size_of::<T>()).ok_or(Errno::EINVAL)?);
    Ok(value)
}

fn bridge(data: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut bridged = Vec::<Range<u64>>::new();
    for range in data {
        match bridged.last_mut() {
            Some(last) if range.start - last.end < LEAST_HOLE => last.end = range.end,
            _ => bridged.push(range),
        }
    }
    bridged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_holes_are_holes() {
        let data = [0..5, LEAST_HOLE..LEAST_HOLE + 1, 2 * LEAST_HOLE + 1..3 * LEAST_HOLE];
        assert_eq!(bridge(data.clone().into_iter()), [0..data[1].end, data[2].clone()]);
    }
}
