//! The files that the guest has heard of, and where each was last seen.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fuse_backend_rs::abi::fuse_abi::ROOT_ID;
use rustix::fs::{FileType, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::caller::User;

/// How many are kept beside the open ones.
pub const MAX_IDLE_NODES: usize = 1 << 16;
const MAX_DEPTH: usize = 4096;

/// Tells a file from any other, and, where the file system knows its birth, from a later one with its number.
#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    born: u64,
    device: u32,
    kind: u16,
}

impl Identity {
    pub fn of(stat: &Statx) -> Self {
        let born = (stat.stx_btime.tv_sec as u64) << 30 | u64::from(stat.stx_btime.tv_nsec);
        Self {
            inode: stat.stx_ino,
            born: if stat.stx_mask & StatxFlags::BTIME.bits() != 0 { born } else { 0 },
            device: stat.stx_dev_major << 20 | stat.stx_dev_minor,
            kind: stat.stx_mode & libc::S_IFMT as u16,
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind.into())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub share: u16,
    parent: u64,
    pub name: CString,
    pub identity: Identity,
    /// The file has lost its last name, or is missing from the directory that its share has moved to.
    pub gone: bool,
    pub owner: User,
    /// How many times the guest has been told of it, less those that it has forgotten.
    lookups: u64,
    /// The size that the guest believes in, unless it will ask again anyway.
    #[serde(skip)]
    pub known_size: Option<u64>,
    /// The time of the file's last change, as of the pages in the guest's cache.
    #[serde(skip)]
    pub cached: Option<(i64, u32)>,
    #[serde(skip)]
    used: Cell<u64>,
}

#[derive(Default)]
pub struct Nodes {
    by_id: BTreeMap<u64, Node>,
    /// Hard links share a node, and so the guest's cache and locks.
    by_identity: BTreeMap<(u16, Identity), u64>,
    clock: Cell<u64>,
}

impl Nodes {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&u64, &Node)> {
        self.by_id.iter()
    }

    pub fn get(&self, id: u64) -> Result<&Node> {
        self.by_id.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn find(&self, share: u16, stat: &Statx) -> Option<u64> {
        self.by_identity.get(&(share, Identity::of(stat))).copied()
    }

    /// The nodes from the top of the share down to this one. All count as used.
    pub fn lineage(&self, mut id: u64) -> Result<Vec<(u64, &Node)>> {
        let (mut lineage, now) = (Vec::new(), self.tick());
        while id != ROOT_ID {
            if lineage.len() == MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            let node = self.get(id)?;
            node.used.set(now);
            lineage.push((id, node));
            id = node.parent;
        }
        lineage.reverse();
        Ok(lineage)
    }

    /// Counts one lookup of the file that is called `name` in `parent`.
    pub fn remember(&mut self, share: u16, parent: u64, name: &CStr, stat: &Statx) -> Result<u64> {
        let id = self.find(share, stat).unwrap_or_else(|| self.add(share, parent, name, Identity::of(stat)));
        self.relocate(id, parent, name)?;
        let now = self.tick();
        let node = self.get_mut(id)?;
        node.lookups = node.lookups.saturating_add(1);
        node.owner = User { uid: stat.stx_uid, gid: stat.stx_gid };
        node.used.set(now);
        Ok(id)
    }

    /// The id follows from the identity, so a file that was evicted comes back as the guest knows it. Under a new
    /// id, the guest would detach whatever is mounted on it.
    fn add(&mut self, share: u16, parent: u64, name: &CStr, identity: Identity) -> u64 {
        let mut id = BuildHasherDefault::<DefaultHasher>::new().hash_one((share, identity)) >> 2 | 1 << 62;
        while self.by_id.contains_key(&id) {
            id += 1;
        }
        let (gone, owner, lookups, known_size, cached, used) = Default::default();
        let name = name.into();
        self.insert(id, Node { share, parent, name, identity, gone, owner, lookups, known_size, cached, used });
        id
    }

    pub fn insert(&mut self, id: u64, node: Node) {
        if !node.gone {
            self.by_identity.insert((node.share, node.identity), id);
        }
        self.by_id.insert(id, node);
    }

    pub fn relocate(&mut self, id: u64, parent: u64, name: &CStr) -> Result<()> {
        let node = self.get(id)?;
        if node.parent == parent && *node.name == *name {
            return Ok(());
        }
        // A bind mount can show a directory within itself.
        if self.lineage(parent)?.iter().any(|&(ancestor, _)| ancestor == id) {
            return Err(Errno::LOOP);
        }
        let node = self.get_mut(id)?;
        (node.parent, node.name) = (parent, name.into());
        Ok(())
    }

    /// From now on the node stands for this other file, or for none.
    pub fn reassign(&mut self, id: u64, identity: Option<Identity>) {
        if let Some(node) = self.remove(id) {
            let (gone, identity) = (identity.is_none(), identity.unwrap_or(node.identity));
            self.insert(id, Node { identity, gone, cached: None, ..node });
        }
    }

    pub fn forget(&mut self, id: u64, lookups: u64, is_pinned: impl Fn(u64, &Node) -> bool) {
        if let Ok(node) = self.get_mut(id) {
            node.lookups = node.lookups.saturating_sub(lookups);
            if node.lookups == 0 && !is_pinned(id, node) {
                self.remove(id);
            }
        }
    }

    /// virtio-fs cannot ask the guest to forget. Files go before directories: the guest comes to a file by its name,
    /// which it can look up again, but it may be standing in a directory.
    pub fn evict(&mut self, is_pinned: impl Fn(u64, &Node) -> bool) {
        let idle = self.by_id.iter().filter(|&(&id, node)| !is_pinned(id, node));
        let mut idle: Vec<_> = idle.map(|(&id, node)| (node.identity.kind().is_dir(), node.used.get(), id)).collect();
        idle.sort_unstable();
        for (.., id) in idle.into_iter().take(MAX_IDLE_NODES / 4) {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: u64) -> Option<Node> {
        let node = self.by_id.remove(&id)?;
        let key = (node.share, node.identity);
        if self.by_identity.get(&key) == Some(&id) {
            self.by_identity.remove(&key);
        }
        Some(node)
    }

    fn tick(&self) -> u64 {
        self.clock.replace(self.clock.get() + 1)
    }
}
