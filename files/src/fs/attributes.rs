//! Owners, modes, times, sizes and extended attributes.

use std::ffi::CStr;

use fuse_backend_rs::abi::fuse_abi::{
    Attr, AttrOut, FATTR_FH, GetxattrIn, GetxattrOut, Kstatfs, ROOT_ID, SetattrIn, SetattrValid, SetxattrIn,
};
use rustix::fs::{
    self, AtFlags, CWD, Gid, OFlags, Statx, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid, XattrFlags,
};
use rustix::io::{Errno, Result};

use super::FileSystem;
use super::caller::User;
use super::host::{permissions, stat};
use super::message::{Reply, Request};

/// For how long the guest goes by a name or by attributes without asking again.
pub const TRUSTED_SECONDS: u64 = 1;
/// The others carry privileges or labels, which are the host's business.
const XATTR_NAMESPACE: &[u8] = b"user.";
/// Linux's limit, for a value and for the list of names.
const MAX_XATTR: usize = 64 << 10;

/// The guest sees one device, so the host's goes into the number. That stays small enough for a JavaScript number.
pub fn inode_number(on: &Statx, inode: u64) -> u64 {
    inode ^ u64::from((on.stx_dev_major << 12 ^ on.stx_dev_minor) & 0x1f_ffff) << 32
}

impl FileSystem {
    /// A device has no number here: it would name one of the guest's.
    pub(super) fn describe(&mut self, id: u64, stat: &Statx) -> Attr {
        if let Ok(node) = self.nodes.get_mut(id) {
            (node.known_size, node.owner) = (Some(stat.stx_size), User { uid: stat.stx_uid, gid: stat.stx_gid });
        }
        Attr {
            ino: inode_number(stat, stat.stx_ino),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: stat.stx_atime.tv_sec as u64,
            mtime: stat.stx_mtime.tv_sec as u64,
            ctime: stat.stx_ctime.tv_sec as u64,
            atimensec: stat.stx_atime.tv_nsec,
            mtimensec: stat.stx_mtime.tv_nsec,
            ctimensec: stat.stx_ctime.tv_nsec,
            mode: stat.stx_mode.into(),
            nlink: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            blksize: stat.stx_blksize,
            ..Default::default()
        }
    }

    fn put_attributes(&mut self, id: u64, stat: &Statx, reply: &mut Reply) -> Result<()> {
        reply.put(AttrOut { attr_valid: TRUSTED_SECONDS, attr: self.describe(id, stat), ..Default::default() })
    }

    pub(super) fn get_attributes(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        if request.node() == ROOT_ID {
            let attr = Attr { ino: ROOT_ID, mode: libc::S_IFDIR | 0o555, nlink: 1, ..Default::default() };
            return reply.put(AttrOut { attr_valid: u32::MAX.into(), attr, ..Default::default() });
        }
        let file = self.reach(request.node())?;
        self.put_attributes(request.node(), &file.stat, reply)
    }

    pub(super) fn set_attributes(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (new, file) = (request.take::<SetattrIn>()?, self.reach(request.node())?);
        let sets = |what: SetattrValid| new.valid & what.bits() != 0;
        if sets(SetattrValid::UID | SetattrValid::GID) {
            let id = |what, id| Some(id).filter(|&id| sets(what) && id != u32::MAX);
            let (uid, gid) = (id(SetattrValid::UID, new.uid), id(SetattrValid::GID, new.gid));
            gid.inspect(|&gid| self.caller.join(gid));
            fs::chownat(&file.fd, c"", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        }
        if sets(SetattrValid::MODE) {
            fs::chmodat(CWD, file.path(), permissions(new.mode), AtFlags::empty())?;
        }
        if sets(SetattrValid::SIZE) {
            let open = match new.valid & FATTR_FH {
                0 => file.open(OFlags::WRONLY)?.into(),
                _ => self.handles.file(request.node(), new.fh)?,
            };
            fs::ftruncate(open, new.size)?;
        }
        if sets(SetattrValid::ATIME | SetattrValid::MTIME) {
            let time = |given, now, seconds: u64, nanoseconds: u32| match (sets(given), sets(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => Timespec { tv_sec: seconds as i64, tv_nsec: nanoseconds.into() },
            };
            let last_access = time(SetattrValid::ATIME, SetattrValid::ATIME_NOW, new.atime, new.atimensec);
            let last_modification = time(SetattrValid::MTIME, SetattrValid::MTIME_NOW, new.mtime, new.mtimensec);
            fs::utimensat(CWD, file.path(), &Timestamps { last_access, last_modification }, AtFlags::empty())?;
        }
        self.put_attributes(request.node(), &stat(&file.fd, c"")?, reply)
    }

    pub(super) fn measure(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        if request.node() == ROOT_ID {
            return reply.put(Kstatfs::default());
        }
        let usage = fs::fstatfs(self.reach(request.node())?.fd)?;
        reply.put(Kstatfs {
            blocks: usage.f_blocks as u64,
            bfree: usage.f_bfree as u64,
            bavail: usage.f_bavail as u64,
            files: usage.f_files as u64,
            ffree: usage.f_ffree as u64,
            bsize: usage.f_bsize as u32,
            namelen: usage.f_namelen as u32,
            frsize: usage.f_frsize as u32,
            ..Default::default()
        })
    }

    pub(super) fn get_xattr(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (GetxattrIn { size, .. }, name) = (request.take()?, xattr_name(request)?);
        let mut buffer = Vec::with_capacity(MAX_XATTR);
        let (value, _) = fs::getxattr(self.reach(request.node())?.path(), name, buffer.spare_capacity_mut())?;
        put_sized(value, size, reply)
    }

    pub(super) fn list_xattrs(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let GetxattrIn { size, .. } = request.take()?;
        if request.node() == ROOT_ID {
            return put_sized(&[], size, reply);
        }
        let mut buffer = Vec::with_capacity(MAX_XATTR);
        let (names, _) = fs::listxattr(self.reach(request.node())?.path(), buffer.spare_capacity_mut())?;
        let names = names.split_inclusive(|&byte| byte == 0).filter(|name| name.starts_with(XATTR_NAMESPACE));
        put_sized(&Vec::from_iter(names).concat(), size, reply)
    }

    pub(super) fn set_xattr(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let (SetxattrIn { size, flags }, name) = (request.take()?, xattr_name(request)?);
        let value = request.bytes(size as usize)?;
        fs::setxattr(self.reach(request.node())?.path(), name, value, XattrFlags::from_bits_retain(flags))
    }

    pub(super) fn remove_xattr(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let name = xattr_name(request)?;
        fs::removexattr(self.reach(request.node())?.path(), name)
    }
}

fn xattr_name<'a>(request: &mut Request<'a>) -> Result<&'a CStr> {
    Some(request.text()?).filter(|name| name.to_bytes().starts_with(XATTR_NAMESPACE)).ok_or(Errno::OPNOTSUPP)
}

/// With no room at all, the guest asks how much it needs.
fn put_sized(bytes: &[u8], room: u32, reply: &mut Reply) -> Result<()> {
    match room as usize {
        0 => reply.put(GetxattrOut { size: bytes.len() as u32, padding: 0 }),
        room if room < bytes.len() => Err(Errno::RANGE),
        _ => reply.put_bytes(bytes),
    }
}
