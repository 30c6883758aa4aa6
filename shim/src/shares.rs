//! The node's own storage that a pod uses: directories and files through a file server, and block devices.
//!
//! None of it is frozen, so a clone has to agree to share what its source can write.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, ensure};
use futures::future::OptionFuture;
use sha2::{Digest, Sha256};
use tiffin_files::{Options, ReadOnly, Server};
use tiffin_proto::Fd;
use tiffin_proto::node::VolumeUse;
use tiffin_vm::Install;
use tokio::sync::SetOnce;

use crate::process::lock;

pub struct Shares {
    requests: Fd,
    cgroup: PathBuf,
    /// Started for the first share.
    server: SetOnce<Server>,
    served: tokio::sync::Mutex<HashMap<String, Served>>,
    uses: Vec<VolumeUse>,
    /// The volumes that have been mounted, each with whether it was writable.
    mounted: Mutex<BTreeMap<String, bool>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Served {
    inode: (u64, u64),
    options: Options,
}

impl Shares {
    pub async fn new(requests: Fd, cgroup: &Path, uses: Vec<VolumeUse>, inherited: Option<Fd>) -> Result<Self> {
        let (server, served, mounted) = Default::default();
        let shares = Self { requests, cgroup: cgroup.into(), server, served, uses, mounted };
        if inherited.is_some() {
            shares.start(inherited).await?;
        }
        Ok(shares)
    }

    /// Gives the share's name in the guest, which depends on `key` and not on the pod. Containers that mount one
    /// volume get one share, so that they see each other's locks and mappings. It is writable if any of them writes.
    pub async fn serve(&self, key: &str, source: &Path, mut options: Options) -> Result<String> {
        let kind = [options.follows_host_mounts, options.read_only == ReadOnly::Top].map(u8::from);
        let name = hex::encode(&Sha256::new().chain_update(kind).chain_update(key).finalize()[..16]);
        let mut served = self.served.lock().await;
        let present = served.get(&name);
        if present.is_some_and(|present| present.options.read_only == ReadOnly::No) {
            options.read_only = ReadOnly::No;
        }
        let wanted = Served { inode: fs::metadata(source).map(|it| (it.dev(), it.ino()))?, options };
        if present != Some(&wanted) {
            if !self.server.initialized() {
                self.start(None).await?;
            }
            self.server.wait().await.share(&name, source, options).await?;
            served.insert(name.clone(), wanted);
        }
        Ok(name)
    }

    /// What a pod's spec calls the source of a mount. A clone may have another claim under the same name.
    pub fn key(&self, container: &str, path: &Path) -> Option<String> {
        self.declared(container, path).map(|it| format!("{}/{}", it.volume, it.part))
    }

    /// Notes that a container has a volume at `path`, and gives the volume's name.
    /// Outside a pod's spec, that is the last part of the path.
    pub fn note(&self, container: &str, path: &Path, writable: bool) -> String {
        let last_part = || path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = self.declared(container, path).map_or_else(last_part, |it| it.volume.clone());
        *lock(&self.mounted).entry(name.clone()).or_default() |= writable;
        name
    }

    pub fn volumes(&self) -> BTreeMap<String, bool> {
        lock(&self.mounted).clone()
    }

    /// For a clone's file server.
    pub async fn save(&self) -> Result<Option<Fd>> {
        match self.server.get() {
            Some(server) => server.save().await.map(Some),
            None => Ok(None),
        }
    }

    /// The guest would wait for its answers for ever.
    pub async fn server_exited(&self) {
        self.server.wait().await.exited().await;
    }

    /// Once the VM has gone, the server ends after the last request that it got.
    pub async fn drained(&self) {
        OptionFuture::from(self.server.get().map(Server::exited)).await;
    }

    fn declared(&self, container: &str, path: &Path) -> Option<&VolumeUse> {
        self.uses.iter().find(|it| it.container == container && it.path == path)
    }

    async fn start(&self, inherited: Option<Fd>) -> Result<()> {
        let program = Install::beside_current_exe()?.file_server;
        let server = Server::start(&program, self.requests.clone(), Some(&self.cgroup), inherited).await?;
        ensure!(self.server.set(server).is_ok(), "the pod has a file server already");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_volume_is_known_by_its_name_and_is_writable_if_any_mount_is() {
        let uses = [("/a", "data"), ("/b/", "models")];
        let uses = uses.map(|(path, name)| VolumeUse {
            container: "main".into(),
            path: path.into(),
            volume: name.into(),
            part: String::new(),
        });
        let shares =
            Shares::new(Fd::new(tempfile::tempfile().unwrap()), Path::new(""), uses.into(), None).await.unwrap();
        assert_eq!(shares.note("main", Path::new("/b"), false), "models");
        shares.note("main", Path::new("/a"), true);
        shares.note("main", Path::new("/a"), false);
        shares.note("outside", Path::new("/mnt/Cache"), true);
        assert_eq!(shares.volumes(), [("cache".into(), true), ("data".into(), true), ("models".into(), false)].into());
    }
}
