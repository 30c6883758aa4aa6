//! Copies small trees of the host for the guest, and keeps the kubelet's volumes up to date there.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use tiffin_proto::guest::{Access, Node};
use tiffin_vm::agent::Agent;
use tokio::time::sleep;

const MAX_BYTES: u64 = 8 << 20;
/// What each entry counts beside its contents, which also bounds their number.
const ENTRY_BYTES: u64 = 512;
const MAX_DEPTH: usize = 24;
const READ_ATTEMPTS: usize = 5;
/// Short beside the kubelet's own period. With inotify a node's default limit would end at 128 pods.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Links are copied as links, so none leads out of the tree on the host.
pub fn read(path: &Path) -> Result<Node> {
    let mut budget = MAX_BYTES;
    read_within(path, &mut budget, MAX_DEPTH).with_context(|| format!("cannot copy {path:?} into the guest"))
}

fn read_within(path: &Path, budget: &mut u64, depth: usize) -> Result<Node> {
    let metadata = fs::symlink_metadata(path)?;
    let bytes = ENTRY_BYTES + if metadata.is_file() { metadata.len() } else { 0 };
    *budget = budget.checked_sub(bytes).with_context(|| format!("it is larger than {} MiB", MAX_BYTES >> 20))?;
    if metadata.is_symlink() {
        return Ok(Node::Symlink(fs::read_link(path)?));
    }
    if metadata.is_file() {
        return Ok(Node::File(access(&metadata), fs::read(path)?));
    }
    ensure!(depth > 0, "it is more than {MAX_DEPTH} directories deep");
    let mut children = BTreeMap::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        children.insert(entry.file_name().to_string_lossy().into(), read_within(&entry.path(), budget, depth - 1)?);
    }
    Ok(Node::Directory(access(&metadata), children))
}

pub fn access(metadata: &Metadata) -> Access {
    Access { uid: metadata.uid(), gid: metadata.gid(), mode: metadata.mode() & 0o7777 }
}

/// The kubelet updates a volume by pointing `..data` at a new directory, and then adds and removes the links beside it.
type Version = (Option<PathBuf>, SystemTime);

fn version(volume: &Path) -> Result<Version> {
    Ok((fs::read_link(volume.join("..data")).ok(), fs::metadata(volume)?.modified()?))
}

/// Reads again if an update came in between, which could leave `..data` pointing at half a directory.
fn read_settled(volume: &Path) -> Result<(Version, Node)> {
    for _ in 0..READ_ATTEMPTS {
        let (before, node) = (version(volume)?, read(volume));
        if version(volume)? == before {
            return Ok((before, node?));
        }
    }
    bail!("{volume:?} keeps changing")
}

/// A ConfigMap, Secret, projected or downward API volume of one container.
pub struct Watched {
    host: PathBuf,
    destination: PathBuf,
    sent: Version,
}

impl Watched {
    pub fn new(host: &Path, destination: &Path) -> Result<(Self, Node)> {
        let (sent, node) = read_settled(host)?;
        Ok((Self { host: host.into(), destination: destination.into(), sent }, node))
    }

    /// An update that fails is tried again at the next poll.
    async fn refresh(&mut self, agent: &Agent, container: &str) -> Result<()> {
        if version(&self.host)? != self.sent {
            let (version, node) = read_settled(&self.host)?;
            agent.update_mirror(container, &self.destination, node).await?;
            self.sent = version;
        }
        Ok(())
    }
}

pub async fn follow(mut volumes: Vec<Watched>, agent: &Agent, container: &str) -> Infallible {
    while !volumes.is_empty() {
        sleep(POLL_INTERVAL).await;
        for volume in &mut volumes {
            if let Err(error) = volume.refresh(agent, container).await {
                log::warn!("cannot update {:?} in container {container:?}: {error:#}", volume.destination);
            }
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn e6_a_link_is_copied_and_not_followed() {
        let root = tempfile::tempdir().unwrap();
        let (volume, canary) = (root.path().join("volume"), root.path().join("canary"));
        fs::create_dir(&volume).unwrap();
        fs::write(&canary, "secret").unwrap();
        fs::write(volume.join("key"), "value").unwrap();
        symlink(&canary, volume.join("link")).unwrap();
        let Node::Directory(_, children) = read(&volume).unwrap() else { panic!("not a directory") };
        assert_eq!(children["link"], Node::Symlink(canary));
        assert!(matches!(&children["key"], Node::File(_, bytes) if bytes == b"value"));
    }

    #[test]
    fn size_and_depth_are_bounded() {
        let root = tempfile::tempdir().unwrap();
        fs::File::create(root.path().join("large")).unwrap().set_len(MAX_BYTES).unwrap();
        assert!(format!("{:#}", read(&root.path().join("large")).unwrap_err()).contains("8 MiB"));
        fs::create_dir_all(root.path().join("d/".repeat(MAX_DEPTH + 1))).unwrap();
        assert!(format!("{:#}", read(&root.path().join("d")).unwrap_err()).contains("deep"));
    }

    #[test]
    fn a_swap_of_the_data_link_is_a_new_version() {
        let volume = tempfile::tempdir().unwrap();
        let swap = |target| {
            symlink(target, volume.path().join("..data_tmp")).unwrap();
            fs::rename(volume.path().join("..data_tmp"), volume.path().join("..data")).unwrap();
            version(volume.path()).unwrap()
        };
        assert_ne!(swap("..1"), swap("..2"));
    }
}
