//! A sandbox's files on the node, and the link by which other shims find it.
//!
//! ```text
//! /run/tiffin/pods/<sandbox>/{socket,console}
//! /run/tiffin/pods/<hash of namespace and name> -> <the newest sandbox of that name>
//! ```

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use tiffin_proto::shim::{SOCKET, link};

const CONSOLE: &str = "console";

pub struct Directory {
    root: PathBuf,
    own: PathBuf,
    link: PathBuf,
}

impl Directory {
    pub fn new(root: &Path, short_id: &str, namespace: &str, name: &str) -> Self {
        Self { root: root.into(), own: root.join(short_id), link: link(root, namespace, name) }
    }

    /// Gives the console file.
    pub fn create(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.own)?;
        File::options().read(true).write(true).create_new(true).open(self.own.join(CONSOLE))
    }

    pub fn socket(&self) -> PathBuf {
        self.own.join(SOCKET)
    }

    /// Takes the pod's name over from any earlier sandbox.
    pub fn claim_name(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        unless_missing(fs::remove_file(&self.link))?;
        symlink(&self.own, &self.link)
    }

    pub fn remove(&self) -> io::Result<()> {
        unless_missing(self.lock().and_then(|_lock| match fs::read_link(&self.link)? == self.own {
            true => fs::remove_file(&self.link),
            false => Ok(()),
        }))?;
        unless_missing(fs::remove_dir_all(&self.own))
    }

    fn lock(&self) -> io::Result<File> {
        let root = File::open(&self.root)?;
        root.lock()?;
        Ok(root)
    }
}

pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn o5_a_stopping_pod_leaves_its_successor_reachable() {
        let root = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|id| {
            let directory = Directory::new(root.path(), id, "team", "web");
            directory.create().unwrap();
            fs::write(directory.socket(), id).unwrap();
            directory.claim_name().unwrap();
            directory
        });
        old.remove().unwrap();
        assert_eq!(fs::read_to_string(link(root.path(), "team", "web").join(SOCKET)).unwrap(), "new");
        new.remove().unwrap();
        new.remove().unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
