//! Whom the host's kernel takes the server for.
//!
//! On a local disk that only decides who owns a new file. A network file system ignores capabilities and judges by
//! user and groups, but a request does not name the caller's supplementary groups. So the server joins the groups
//! of the files that it passes: the guest's kernel has checked already that the caller may.

use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups};
use serde::{Deserialize, Serialize};

/// What fits NFS's plain credentials.
const MAX_GROUPS: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Default)]
pub struct Caller {
    user: User,
    /// The latest first.
    groups: Vec<Gid>,
}

impl Caller {
    pub fn user(&self) -> User {
        self.user
    }

    pub fn act_as(&mut self, user: User) {
        if self.user != user {
            setfsgid(Gid::from_raw(user.gid));
            setfsuid(Uid::from_raw(user.uid));
            self.user = user;
        }
    }

    pub fn join(&mut self, group: u32) {
        let group = Gid::from_raw(group);
        if let Some(index) = self.groups.iter().position(|&joined| joined == group) {
            self.groups[..=index].rotate_right(1);
            return;
        }
        self.groups.truncate(MAX_GROUPS - 1);
        self.groups.insert(0, group);
        // No group has the number -1.
        if setgroups(&self.groups).is_err() {
            self.groups.remove(0);
        }
    }
}
