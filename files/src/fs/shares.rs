//! The entries of the root, and the way from a node to its file in one of them.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, ensure};
use fuse_backend_rs::abi::fuse_abi::ROOT_ID;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::FileSystem;
use super::handles::{Access, Handles};
use super::host::{Held, kind};
use super::message::check_name;
use super::nodes::{Identity, Node};

pub const MAX_SHARES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: CString,
    /// The node of `root`.
    pub top: u64,
    /// A clone lacks it until its own spec grants it.
    #[serde(skip)]
    pub root: Option<Rc<OwnedFd>>,
    /// Checked here too, since a mount that the host makes later arrives writable.
    #[serde(skip)]
    writable: bool,
}

/// Whether a node has to stay, whatever the guest forgets.
pub fn pinned<'a>(shares: &'a [Share], handles: &'a Handles) -> impl Fn(u64, &Node) -> bool + 'a {
    |id, node| shares[usize::from(node.share)].top == id || handles.of(id).next().is_some()
}

impl FileSystem {
    pub fn share(&mut self, name: &str, root: OwnedFd, read_only: bool) -> anyhow::Result<()> {
        let entry = CString::new(name).ok().filter(|name| check_name(name).is_ok());
        let name = entry.with_context(|| format!("{name:?} cannot name a share"))?;
        let root = Held::new(root.into())?;
        let index = self.shares.iter().position(|share| share.name == name).unwrap_or(self.shares.len());
        if index == self.shares.len() {
            ensure!(index < MAX_SHARES, "a pod can have at most {MAX_SHARES} shares");
            self.shares.push(Share { name: name.clone(), top: 0, root: None, writable: false });
        }
        let share = &mut self.shares[index];
        (share.root, share.writable) = (Some(root.fd), !read_only);
        let has_moved = self.nodes.get(share.top).is_ok_and(|top| top.identity != Identity::of(&root.stat));
        if has_moved {
            self.adopt_files(index as u16);
        }
        self.shares[index].top = self.nodes.remember(index as u16, ROOT_ID, &name, &root.stat)?;
        self.reopen_files(index as u16, has_moved);
        Ok(())
    }

    /// In another directory, a file of the same path and type counts as the same file.
    fn adopt_files(&mut self, share: u16) {
        let nodes = self.nodes.iter().filter(|(_, node)| node.share == share && !node.gone);
        for (id, owner, old) in Vec::from_iter(nodes.map(|(&id, node)| (id, node.owner, node.identity))) {
            self.caller.act_as(owner);
            let found = self.walk(id).ok().filter(|found| kind(&found.stat) == old.kind());
            self.nodes.reassign(id, found.map(|found| Identity::of(&found.stat)));
        }
    }

    fn reopen_files(&mut self, share: u16, has_moved: bool) {
        let open =
            self.handles.open.iter().filter(|((id, _), _)| self.nodes.get(*id).is_ok_and(|it| it.share == share));
        for (key, access, opener) in Vec::from_iter(open.map(|(&key, handle)| (key, handle.access, handle.opener))) {
            self.caller.act_as(opener);
            let file = self.locate(key.0).and_then(|found| match found.open(access.flags()) {
                Err(Errno::ROFS) => found.open(Access::Read.flags()),
                opened => opened,
            });
            // A file that has lost its name stays open for as long as the share stays where it is.
            if file.is_ok() || has_moved {
                self.handles.open.entry(key).and_modify(|handle| handle.file = file.ok().map(Rc::new));
            }
        }
    }

    /// Whatever lies at the node's path.
    fn walk(&mut self, id: u64) -> Result<Held> {
        let root = self.shares[usize::from(self.nodes.get(id)?.share)].root.as_ref().ok_or(Errno::STALE)?;
        let lineage = self.nodes.lineage(id)?;
        lineage.iter().for_each(|(_, node)| self.caller.join(node.owner.gid));
        Held::beneath(root, &Vec::from_iter(lineage.iter().skip(1).map(|(_, node)| node.name.to_bytes())))
    }

    /// The node's file, if it is still at its path, and so within its share.
    pub(super) fn locate(&mut self, id: u64) -> Result<Held> {
        let found = self.walk(id).map_err(|errno| match errno {
            Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV => Errno::STALE,
            other => other,
        })?;
        let node = self.nodes.get(id)?;
        if !node.gone && node.identity == Identity::of(&found.stat) { Ok(found) } else { Err(Errno::STALE) }
    }

    /// The node's file, even if the guest has only kept it open. Not for looking into a directory.
    pub(super) fn reach(&mut self, id: u64) -> Result<Held> {
        let Some(file) = self.handles.of(id).find_map(|handle| handle.file.clone()) else { return self.locate(id) };
        let held = Held::new(file)?;
        self.caller.join(held.stat.stx_gid);
        Ok(held)
    }

    pub(super) fn prepare_change(&mut self, id: u64) -> Result<()> {
        if id == ROOT_ID {
            return Err(Errno::ROFS);
        }
        let node = self.nodes.get_mut(id)?;
        node.known_size = None;
        match self.shares[usize::from(node.share)] {
            Share { root: None, .. } => Err(Errno::STALE),
            Share { writable: false, .. } => Err(Errno::ROFS),
            _ => Ok(()),
        }
    }
}
