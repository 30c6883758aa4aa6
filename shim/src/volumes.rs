//! Finds a place in the guest for each of a container's bind mounts.

mod kind;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};
use oci_spec::runtime as oci;
use tiffin_files::{Options, ReadOnly, has_submounts};
use tiffin_proto::guest::{Medium, Mount, Scratch, Source};

use self::kind::{Kind, Owner, classify};
use crate::devices;
use crate::error::unsupported;
use crate::mirror::{self, Watched};
use crate::pod::Pod;
use crate::spec::has_option;

#[derive(Default)]
pub struct Volumes {
    pub mounts: Vec<Mount>,
    /// From hostPath volumes, each with whether it is writable.
    pub devices: Vec<(oci::LinuxDevice, bool)>,
    pub watched: Vec<Watched>,
    pub termination_log: Option<TerminationLog>,
}

pub struct TerminationLog {
    pub host: PathBuf,
    pub guest: PathBuf,
}

impl Volumes {
    pub async fn attach(pod: &Pod, container: &str, container_id: &str, binds: &[oci::Mount]) -> Result<Self> {
        let owner = Owner { pod_uid: &pod.sandbox.pod.uid, sandbox_id: &pod.sandbox.id, container_id };
        let mut volumes = Self::default();
        for bind in binds {
            let added = volumes.add(pod, container, &owner, bind).await;
            added.with_context(|| format!("cannot mount {:?}", bind.destination()))?;
        }
        Ok(volumes)
    }

    async fn add(&mut self, pod: &Pod, container: &str, owner: &Owner<'_>, bind: &oci::Mount) -> Result<()> {
        let (host, destination) = (bind.source().as_deref().context("it has no source")?, bind.destination());
        if has_option(bind, "rshared") {
            return Err(unsupported("mountPropagation: Bidirectional"));
        }
        let mut read_only = has_option(bind, "ro") || has_option(bind, "rro");
        let source = match classify(host, owner) {
            Kind::Fixed => Source::Mirror(mirror::read(host)?),
            Kind::Updated => {
                let (watched, node) = Watched::new(host, destination)?;
                self.watched.push(watched);
                Source::Mirror(node)
            }
            Kind::TerminationLog => {
                self.termination_log = Some(TerminationLog { host: host.into(), guest: destination.clone() });
                Source::Mirror(mirror::read(host)?)
            }
            Kind::Scratch { name, directory } => Source::Scratch(scratch(pod, name, &directory, host).await?),
            Kind::ImageVolume => Source::ImageVolume,
            Kind::Node if host == "/dev" => return Err(unsupported("a hostPath volume of the node's /dev")),
            Kind::Node => {
                if let Some(device) = devices::mounted_at(destination, &fs::metadata(host)?) {
                    self.devices.push((device, !read_only));
                    return Ok(());
                }
                let options = share_options(bind, host)?;
                read_only = options.read_only == ReadOnly::All;
                pod.shares().note(container, destination, !read_only);
                let key = pod.shares().key(container, destination).unwrap_or_else(|| owner.anonymous(host));
                Source::Share(pod.shares().serve(&key, host, options).await?)
            }
        };
        self.mounts.push(Mount { destination: destination.clone(), source, read_only });
        Ok(())
    }
}

/// Kubernetes leaves the mounts below a read-only one writable, unless the pod says `recursiveReadOnly`.
fn share_options(bind: &oci::Mount, source: &Path) -> Result<Options> {
    let read_only = match (has_option(bind, "rro"), has_option(bind, "ro")) {
        (false, false) => ReadOnly::No,
        (false, true) if has_submounts(source)? => ReadOnly::Top,
        _ => ReadOnly::All,
    };
    Ok(Options { read_only, follows_host_mounts: has_option(bind, "rslave") })
}

/// The mount and the mode of the directory on the host tell what the pod asked for.
async fn scratch(pod: &Pod, name: String, directory: &Path, mounted: &Path) -> Result<Scratch> {
    let metadata = fs::metadata(directory)?;
    let medium = match memory_medium(directory, &metadata)? {
        Some(memory) => memory,
        None => Medium::Disk { slot: pod.vm().disk(&format!("volume {name}"), directory).await? },
    };
    let sub_path =
        find(directory, &fs::metadata(mounted)?).context("its subPath is not a directory of the emptyDir")?;
    Ok(Scratch { name, medium, access: mirror::access(&metadata), sub_path })
}

fn memory_medium(directory: &Path, metadata: &fs::Metadata) -> Result<Option<Medium>> {
    let file_system = statfs(directory)?;
    let is_mount = fs::metadata(directory.join(".."))?.dev() != metadata.dev();
    let bytes = Some(file_system.blocks() * file_system.block_size() as u64).filter(|&bytes| bytes > 0);
    match file_system.filesystem_type() {
        HUGETLBFS_MAGIC => Err(unsupported("an emptyDir of huge pages")),
        TMPFS_MAGIC if is_mount => Ok(Some(Medium::Memory { bytes })),
        _ => Ok(None),
    }
}

/// A subPath arrives as a bind mount of a directory that the kubelet has made in the volume.
fn find(directory: &Path, wanted: &fs::Metadata) -> Option<PathBuf> {
    let metadata = fs::symlink_metadata(directory).ok().filter(fs::Metadata::is_dir)?;
    if (metadata.dev(), metadata.ino()) == (wanted.dev(), wanted.ino()) {
        return Some(PathBuf::new());
    }
    let within = |entry: fs::DirEntry| Some(Path::new(&entry.file_name()).join(find(&entry.path(), wanted)?));
    fs::read_dir(directory).ok()?.flatten().find_map(within)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sub_path_is_found_by_its_inode() {
        let volume = tempfile::tempdir().unwrap();
        ["a/b", "c"].iter().for_each(|path| fs::create_dir_all(volume.path().join(path)).unwrap());
        let sub_path = |path| find(volume.path(), &fs::metadata(volume.path().join(path)).unwrap());
        assert_eq!(["a/b", "", ".."].map(sub_path), [Some("a/b".into()), Some("".into()), None]);
    }
}
