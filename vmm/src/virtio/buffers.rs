//! Scattered guest memory, read or written as one stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use vm_memory::{ByteValued, VolatileSlice};

/// Each operation consumes the bytes that it has moved.
#[derive(Default)]
pub struct Buffers<'a> {
    slices: VecDeque<VolatileSlice<'a>>,
    length: usize,
}

impl<'a> Buffers<'a> {
    pub fn push(&mut self, slice: VolatileSlice<'a>) {
        self.length += slice.len();
        self.slices.push_back(slice);
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'a>> {
        self.slices.iter()
    }

    /// Splits off the first `count` bytes, or all if there are fewer.
    pub fn take(&mut self, count: usize) -> Self {
        let mut front = Self::default();
        self.consume(count, |slice| front.push(slice));
        front
    }

    pub fn skip(&mut self, count: usize) {
        self.consume(count, drop);
    }

    pub fn get<T: ByteValued>(&mut self) -> io::Result<T> {
        if self.length < size_of::<T>() {
            return Err(io::Error::other("a request is shorter than its header"));
        }
        let mut value = T::zeroed();
        self.copy_to(value.as_mut_slice());
        Ok(value)
    }

    pub fn copy_to(&mut self, bytes: &mut [u8]) {
        let mut done = 0;
        self.consume(bytes.len(), |slice| done += slice.copy_to(&mut bytes[done..]));
    }

    /// Copies as many of the bytes as fit, and says how many.
    pub fn put(&mut self, bytes: &[u8]) -> usize {
        let mut done = 0;
        self.consume(bytes.len(), |slice| {
            slice.copy_from(&bytes[done..]);
            done += slice.len();
        });
        done
    }

    pub fn read_from(&mut self, source: impl AsFd) -> io::Result<usize> {
        // SAFETY: see `transfer`.
        self.transfer(|vectors, count| unsafe { libc::readv(source.as_fd().as_raw_fd(), vectors, count) })
    }

    pub fn write_to(&mut self, sink: impl AsFd) -> io::Result<usize> {
        // SAFETY: see `transfer`.
        self.transfer(|vectors, count| unsafe { libc::writev(sink.as_fd().as_raw_fd(), vectors, count) })
    }

    /// Fills the buffers, with zeros where the file has ended.
    pub fn read_all_at(&mut self, file: &File, offset: u64) -> io::Result<()> {
        let end = offset + self.length as u64;
        while !self.is_empty() {
            let at = (end - self.length as u64) as i64;
            // SAFETY: see `transfer`.
            if self.transfer(|vectors, count| unsafe { libc::preadv(file.as_raw_fd(), vectors, count, at) })? == 0 {
                self.zero();
            }
        }
        Ok(())
    }

    pub fn write_all_at(&mut self, file: &File, offset: u64) -> io::Result<()> {
        let end = offset + self.length as u64;
        while !self.is_empty() {
            let at = (end - self.length as u64) as i64;
            // SAFETY: see `transfer`.
            if self.transfer(|vectors, count| unsafe { libc::pwritev(file.as_raw_fd(), vectors, count, at) })? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }

    pub fn zero(&mut self) {
        while self.put(&[0; 4096]) > 0 {}
    }

    /// Calls `io` with `count` vectors. Each describes a live slice of volatile memory, which the kernel
    /// may read or write while the guest does too.
    fn transfer(&mut self, io: impl FnOnce(*const libc::iovec, i32) -> isize) -> io::Result<usize> {
        let vector = |slice: &VolatileSlice| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let vectors: Vec<_> = self.slices.iter().map(vector).collect();
        let moved = Errno::result(io(vectors.as_ptr(), vectors.len() as i32))? as usize;
        self.skip(moved);
        Ok(moved)
    }

    fn consume(&mut self, mut count: usize, mut each: impl FnMut(VolatileSlice<'a>)) {
        while count > 0
            && let Some(mut slice) = self.slices.pop_front()
        {
            if slice.len() > count
                && let Ok((front, rest)) = slice.split_at(count)
            {
                self.slices.push_front(rest);
                slice = front;
            }
            count -= slice.len();
            self.length -= slice.len();
            each(slice);
        }
    }
}

#[cfg(test)]
impl<'a> From<&'a mut [u8]> for Buffers<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let mut buffers = Self::default();
        // Uneven pieces, so that every test crosses their edges.
        bytes.chunks_mut(3000).for_each(|piece| buffers.push(piece.into()));
        buffers
    }
}
