//! Takes a request apart and puts its reply together. Names and lengths are checked here.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use fuse_backend_rs::abi::fuse_abi::InHeader;
use rustix::io::{Errno, Result};
use vm_memory::ByteValued;

/// The most that one request reads or writes.
pub const MAX_DATA: usize = 1 << 20;
const MAX_NAME: usize = 255;

pub struct Request<'a> {
    pub header: InHeader,
    rest: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut request = Self { header: InHeader::default(), rest: bytes };
        request.header = request.take()?;
        Ok(request)
    }

    pub fn node(&self) -> u64 {
        self.header.nodeid
    }

    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or(Errno::INVAL)
    }

    pub fn take<T: ByteValued + Default>(&mut self) -> Result<T> {
        let mut value = T::default();
        value.as_mut_slice().copy_from_slice(self.bytes(size_of::<T>())?);
        Ok(value)
    }

    pub fn text(&mut self) -> Result<&'a CStr> {
        let text = CStr::from_bytes_until_nul(self.rest).map_err(|_| Errno::INVAL)?;
        self.bytes(text.count_bytes() + 1).map(|_| text)
    }

    /// The name of an entry of a directory.
    pub fn name(&mut self) -> Result<&'a CStr> {
        let name = self.text()?;
        check_name(name).map(|()| name)
    }
}

pub fn check_name(name: &CStr) -> Result<()> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL),
        name if name.contains(&b'/') => Err(Errno::INVAL),
        name if name.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
        _ => Ok(()),
    }
}

/// What follows a reply's header.
pub struct Reply<'a> {
    output: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> Reply<'a> {
    pub fn new(output: &'a mut Vec<u8>) -> Self {
        Self { start: output.len(), output }
    }

    pub fn length(&self) -> usize {
        self.output.len() - self.start
    }

    pub fn put(&mut self, value: impl ByteValued) -> Result<()> {
        self.put_bytes(value.as_slice())
    }

    pub fn put_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.extend_from_slice(bytes);
        Ok(())
    }

    /// Has `read` put up to `size` bytes straight into the reply.
    pub fn fill(
        &mut self,
        size: usize,
        read: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<(&mut [u8], &mut [MaybeUninit<u8>])>,
    ) -> Result<()> {
        let size = size.min(MAX_DATA);
        self.output.reserve(size);
        let filled = read(&mut self.output.spare_capacity_mut()[..size])?.0.len();
        // SAFETY: `read` is one of rustix's calls, which give back the start of the buffer that they initialized.
        unsafe { self.output.set_len(self.output.len() + filled) };
        Ok(())
    }
}
