//! Opening, reading and writing. The guest caches what it reads, and writes through.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use fuse_backend_rs::abi::fuse_abi::{
    CopyFileRangeIn, CreateIn, FSYNC_FDATASYNC, FallocateIn, FlushIn, FsyncIn, LseekIn, LseekOut, OpenIn, OpenOptions,
    OpenOut, ROOT_ID, ReadIn, ReleaseIn, WRITE_CACHE, WriteIn, WriteOut,
};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom, Statx};
use rustix::io::{self, Errno, ReadWriteFlags, Result};

use super::FileSystem;
use super::handles::{Access, Handle};
use super::host::{Held, kind, permissions, stat};
use super::message::{Reply, Request};

/// The guest need not tell of each `close`. It is newer than the library's definitions.
const NO_FLUSH: u32 = 1 << 5;
/// A longer copy takes several requests, so that others get their turn.
const MAX_COPY: u64 = 16 << 20;
/// A file that changed less long ago could change again and keep its times.
const SETTLED_SECONDS: i64 = 2;

impl FileSystem {
    /// An open sees all that was written before it. Since its reply cannot carry attributes, a guest that knows an
    /// older file or size is told to look again, once.
    pub(super) fn open(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (OpenIn { flags, .. }, id) = (request.take()?, request.node());
        let retry = self.retrying.iter().position(|&pid| pid == request.header.pid);
        let is_retry = retry.and_then(|index| self.retrying.remove(index)).is_some();
        let file = if is_retry { self.reach(id)? } else { self.locate(id)? };
        if !is_retry && self.nodes.get(id)?.known_size.is_some_and(|size| size != file.stat.stx_size) {
            return Err(Errno::STALE);
        }
        let access = Access::of(flags);
        let host_flags = access.flags() | OFlags::from_bits_retain(flags) & OFlags::TRUNC;
        if host_flags != OFlags::RDONLY {
            self.prepare_change(id)?;
        }
        self.handles.check_room()?;
        let caching = self.caching(id, &file)?;
        let mut opened = self.keep_open(id, file.open(host_flags)?, access, &file.stat);
        opened.open_flags |= caching.bits();
        reply.put(opened)
    }

    fn caching(&mut self, id: u64, file: &Held) -> Result<OpenOptions> {
        // Files such as those of /proc and /sys have sizes and times that mean nothing.
        if file.stat.stx_blocks == 0 && file.stat.stx_dev_major == 0 && is_of_the_kernel(&file.fd)? {
            return Ok(OpenOptions::DIRECT_IO);
        }
        let changed = (file.stat.stx_ctime.tv_sec, file.stat.stx_ctime.tv_nsec);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let settled = Some(changed).filter(|&(seconds, _)| seconds <= now - SETTLED_SECONDS);
        let cached = std::mem::replace(&mut self.nodes.get_mut(id)?.cached, settled);
        Ok(if cached == Some(changed) { OpenOptions::KEEP_CACHE } else { OpenOptions::empty() })
    }

    pub(super) fn create(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (CreateIn { flags, mode, .. }, name) = (request.take()?, request.name()?);
        let access = Access::of(flags);
        self.handles.check_room()?;
        let file = match self.locate(request.node())?.create(name, access.flags(), permissions(mode)) {
            // Another has just made it, and the guest has yet to check that the caller may open it.
            Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => Err(Errno::STALE),
            created => created,
        }?;
        let stat = stat(&file, c"")?;
        let entry = self.introduce(request.node(), name, &stat)?;
        reply.put(entry)?;
        reply.put(self.keep_open(entry.nodeid, file, access, &stat))
    }

    pub(super) fn open_directory(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        if request.node() == ROOT_ID {
            return reply.put(OpenOut::default());
        }
        self.handles.check_room()?;
        let directory = self.locate(request.node())?;
        let file = directory.open(OFlags::RDONLY | OFlags::DIRECTORY)?;
        reply.put(self.keep_open(request.node(), file, Access::Read, &directory.stat))
    }

    fn keep_open(&mut self, id: u64, file: OwnedFd, access: Access, stat: &Statx) -> OpenOut {
        let fh = self.handles.add(id, Handle { access, opener: self.caller.user(), file: Some(file.into()) });
        // A network file system sends its writes, and reports their errors, on `close`. It is on no block device.
        let needs_flush = access != Access::Read && stat.stx_dev_major == 0 && kind(stat).is_file();
        OpenOut { fh, open_flags: if needs_flush { 0 } else { NO_FLUSH }, ..Default::default() }
    }

    pub(super) fn read(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let ReadIn { fh, offset, size, .. } = request.take()?;
        let file = self.handles.file(request.node(), fh)?;
        reply.fill(size as usize, |buffer| io::pread(file, buffer, offset))
    }

    pub(super) fn write(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let WriteIn { fh, offset, size, fuse_flags, flags, .. } = request.take()?;
        let (file, data) = (self.handles.file(request.node(), fh)?, request.bytes(size as usize)?);
        // The host knows where the end is, if others append too. Pages of a mapping come through any open file.
        let written = if flags & OFlags::APPEND.bits() != 0 && fuse_flags & WRITE_CACHE == 0 {
            io::pwritev2(file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)?
        } else {
            io::pwrite(file, data, offset)?
        };
        reply.put(WriteOut { size: written as u32, padding: 0 })
    }

    pub(super) fn copy(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let CopyFileRangeIn { fh_in, mut offset_in, nodeid_out, fh_out, mut offset_out, len, .. } = request.take()?;
        self.prepare_change(nodeid_out)?;
        let (from, to) = (self.handles.file(request.node(), fh_in)?, self.handles.file(nodeid_out, fh_out)?);
        let length = len.min(MAX_COPY) as usize;
        let copied = fs::copy_file_range(from, Some(&mut offset_in), to, Some(&mut offset_out), length)?;
        reply.put(WriteOut { size: copied as u32, padding: 0 })
    }

    pub(super) fn allocate(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let FallocateIn { fh, offset, length, mode, .. } = request.take()?;
        fs::fallocate(self.handles.file(request.node(), fh)?, FallocateFlags::from_bits_retain(mode), offset, length)
    }

    pub(super) fn seek(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let LseekIn { fh, offset, whence, .. } = request.take()?;
        let target = match whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        reply.put(LseekOut { offset: fs::seek(self.handles.file(request.node(), fh)?, target)? })
    }

    pub(super) fn sync(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let FsyncIn { fh, fsync_flags, .. } = request.take()?;
        let file = self.handles.file(request.node(), fh)?;
        if fsync_flags & FSYNC_FDATASYNC != 0 { fs::fdatasync(file) } else { fs::fsync(file) }
    }

    pub(super) fn flush(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let FlushIn { fh, .. } = request.take()?;
        // A file that a clone has lost can still be closed.
        let Ok(file) = self.handles.file(request.node(), fh) else { return Ok(()) };
        nix::unistd::close(io::dup(file)?).map_err(|errno| Errno::from_raw_os_error(errno as i32))
    }

    pub(super) fn release(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let ReleaseIn { fh, .. } = request.take()?;
        self.handles.open.remove(&(request.node(), fh));
        Ok(())
    }
}

fn is_of_the_kernel(file: &OwnedFd) -> Result<bool> {
    use libc::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC};
    Ok([PROC_SUPER_MAGIC, SYSFS_MAGIC, CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC].contains(&fs::fstatfs(file)?.f_type))
}
