//! Looking names up, listing them, and making, moving and removing them.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use fuse_backend_rs::abi::fuse_abi::{
    BatchForgetIn, Dirent, Direntplus, EntryOut, ForgetIn, ForgetOne, LinkIn, MkdirIn, MknodIn, ROOT_ID, ReadIn,
    Rename2In, RenameIn,
};
use rustix::fs::{self, AtFlags, CWD, FileType, RawDir, RenameFlags, SeekFrom, Statx};
use rustix::io::{Errno, Result};

use super::FileSystem;
use super::attributes::{TRUSTED_SECONDS, inode_number};
use super::host::{Held, kind, permissions, stat};
use super::message::{MAX_DATA, Reply, Request, check_name};
use super::nodes::MAX_IDLE_NODES;
use super::shares::pinned;

impl FileSystem {
    /// A name that is missing is not cached, so a file shows as soon as the host has made it.
    pub(super) fn look_up(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let name = request.name()?;
        if request.node() != ROOT_ID {
            return self.make(request.node(), name, reply, |_| Ok(()));
        }
        let nodeid = self.shares.iter().find(|it| *it.name == *name && it.root.is_some()).ok_or(Errno::NOENT)?.top;
        let top = self.locate(nodeid)?;
        reply.put(EntryOut { nodeid, attr: self.describe(nodeid, &top.stat), ..Default::default() })
    }

    /// Tells the guest of a file, which it then has to forget.
    pub(super) fn introduce(&mut self, parent: u64, name: &CStr, stat: &Statx) -> Result<EntryOut> {
        let share = self.nodes.get(parent)?.share;
        let nodeid = self.nodes.remember(share, parent, name, stat)?;
        let attr = self.describe(nodeid, stat);
        Ok(EntryOut { nodeid, entry_valid: TRUSTED_SECONDS, attr_valid: TRUSTED_SECONDS, attr, ..Default::default() })
    }

    pub(super) fn make_room_for_nodes(&mut self) {
        if self.nodes.iter().len() >= MAX_IDLE_NODES + self.handles.open.len() {
            // A clone needs the paths of the open files.
            self.handles.open.keys().for_each(|&(id, _)| drop(self.nodes.lineage(id)));
            self.nodes.evict(pinned(&self.shares, &self.handles));
        }
    }

    pub(super) fn forget(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let ForgetIn { nlookup } = request.take()?;
        self.nodes.forget(request.node(), nlookup, pinned(&self.shares, &self.handles));
        Ok(())
    }

    pub(super) fn forget_many(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        for _ in 0..request.take::<BatchForgetIn>()?.count {
            let ForgetOne { nodeid, nlookup } = request.take()?;
            self.nodes.forget(nodeid, nlookup, pinned(&self.shares, &self.handles));
        }
        Ok(())
    }

    pub(super) fn list(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let ReadIn { fh, offset, size, .. } = request.take()?;
        let room = (size as usize).min(MAX_DATA);
        if request.node() == ROOT_ID {
            return self.list_shares(offset, room, reply);
        }
        let directory = Held::new(self.handles.file(request.node(), fh)?)?;
        fs::seek(&directory.fd, SeekFrom::Start(offset))?;
        // About as many entries as fill the one page that the guest asks for.
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(&directory.fd, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name();
            if reply.length() + listed_size(name) > room {
                break;
            }
            // An entry without a node is only a name, as `.` and `..` must be.
            let found = check_name(name).and_then(|()| stat(&directory.fd, name));
            let out = found.and_then(|stat| self.introduce(request.node(), name, &stat)).unwrap_or_default();
            let (ino, mode) = match out.nodeid {
                0 => (inode_number(&directory.stat, entry.ino()), entry.file_type().as_raw_mode()),
                _ => (out.attr.ino, out.attr.mode),
            };
            let type_ = if mode == libc::S_IFMT { libc::DT_UNKNOWN.into() } else { mode >> 12 };
            put_entry(reply, out, Dirent { ino, off: entry.next_entry_cookie(), namelen: 0, type_ }, name)?;
        }
        Ok(())
    }

    fn list_shares(&self, offset: u64, room: usize, reply: &mut Reply) -> Result<()> {
        for (share, off) in self.shares.iter().zip(1..).filter(|&(share, off)| off > offset && share.root.is_some()) {
            if reply.length() + listed_size(&share.name) > room {
                break;
            }
            put_entry(reply, EntryOut::default(), Dirent { ino: share.top, off, ..Default::default() }, &share.name)?;
        }
        Ok(())
    }

    pub(super) fn read_link(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        reply.put_bytes(fs::readlinkat(self.locate(request.node())?.fd, c"", Vec::new())?.as_bytes())
    }

    /// Answers with the entry that is there once `make` has worked in the directory.
    fn make(&mut self, parent: u64, name: &CStr, reply: &mut Reply, make: impl Fn(&Held) -> Result<()>) -> Result<()> {
        let directory = self.locate(parent)?;
        make(&directory)?;
        reply.put(self.introduce(parent, name, &stat(&directory.fd, name)?)?)
    }

    pub(super) fn make_directory(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (MkdirIn { mode, .. }, name) = (request.take()?, request.name()?);
        self.make(request.node(), name, reply, |directory| fs::mkdirat(&directory.fd, name, permissions(mode)))
    }

    /// A FIFO or a socket is only a name on the host. The guest's kernel provides what is behind it.
    pub(super) fn make_node(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (MknodIn { mode, .. }, name) = (request.take()?, request.name()?);
        let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) = FileType::from_raw_mode(mode) else {
            return Err(Errno::PERM);
        };
        self.make(request.node(), name, reply, |directory| fs::mknodat(&directory.fd, name, kind, permissions(mode), 0))
    }

    pub(super) fn make_symlink(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (name, target) = (request.name()?, request.text()?);
        self.make(request.node(), name, reply, |directory| fs::symlinkat(target, &directory.fd, name))
    }

    pub(super) fn link(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let (LinkIn { oldnodeid }, name) = (request.take()?, request.name()?);
        self.common_share(oldnodeid, request.node())?;
        let file = self.reach(oldnodeid)?;
        self.make(request.node(), name, reply, |directory| {
            fs::linkat(CWD, file.path(), &directory.fd, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    pub(super) fn unlink(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        self.remove(request, AtFlags::empty())
    }

    pub(super) fn remove_directory(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        self.remove(request, AtFlags::REMOVEDIR)
    }

    fn remove(&mut self, request: &mut Request, flags: AtFlags) -> Result<()> {
        let (name, directory) = (request.name()?, self.locate(request.node())?);
        let removed = stat(&directory.fd, name)?;
        fs::unlinkat(&directory.fd, name, flags)?;
        self.note_removal(self.nodes.get(request.node())?.share, &removed);
        Ok(())
    }

    /// The next file can get the same number within the same tick of the clock, and must not pass for this one.
    fn note_removal(&mut self, share: u16, removed: &Statx) {
        if let Some(id) = self.nodes.find(share, removed)
            && (removed.stx_nlink <= 1 || kind(removed).is_dir())
        {
            self.nodes.reassign(id, None);
        }
    }

    pub(super) fn rename(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let RenameIn { newdir } = request.take()?;
        self.move_entry(request, newdir, RenameFlags::empty())
    }

    pub(super) fn rename_with_flags(&mut self, request: &mut Request, _: &mut Reply) -> Result<()> {
        let Rename2In { newdir, flags, .. } = request.take()?;
        let flags = RenameFlags::from_bits_retain(flags);
        // A whiteout is a device.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        self.move_entry(request, newdir, flags)
    }

    fn move_entry(&mut self, request: &mut Request, new_parent: u64, flags: RenameFlags) -> Result<()> {
        let (old_parent, old_name, new_name) = (request.node(), request.name()?, request.name()?);
        let share = self.common_share(old_parent, new_parent)?;
        let (old, new) = (self.locate(old_parent)?, self.locate(new_parent)?);
        let (moved, displaced) = (stat(&old.fd, old_name)?, stat(&new.fd, new_name));
        fs::renameat_with(&old.fd, old_name, &new.fd, new_name, flags)?;
        match displaced {
            Ok(other) if flags.contains(RenameFlags::EXCHANGE) => self.note_move(share, &other, old_parent, old_name),
            Ok(other) => self.note_removal(share, &other),
            Err(_) => {}
        }
        self.note_move(share, &moved, new_parent, new_name);
        Ok(())
    }

    fn note_move(&mut self, share: u16, moved: &Statx, parent: u64, name: &CStr) {
        if let Some(id) = self.nodes.find(share, moved) {
            // Failing that, the next lookup finds it.
            let _ = self.nodes.relocate(id, parent, name);
        }
    }

    fn common_share(&self, one: u64, other: u64) -> Result<u16> {
        let share = self.nodes.get(one)?.share;
        if self.nodes.get(other)?.share == share { Ok(share) } else { Err(Errno::XDEV) }
    }
}

fn listed_size(name: &CStr) -> usize {
    size_of::<Direntplus>() + name.count_bytes().next_multiple_of(8)
}

fn put_entry(reply: &mut Reply, entry_out: EntryOut, dirent: Dirent, name: &CStr) -> Result<()> {
    let length = name.count_bytes();
    reply.put(Direntplus { entry_out, dirent: Dirent { namelen: length as u32, ..dirent } })?;
    reply.put_bytes(name.to_bytes())?;
    reply.put_bytes(&[0; 8][..length.next_multiple_of(8) - length])
}
