//! Tells what each bind mount is from its source, the only clue that the kubelet gives, and finds its place in the guest.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, statfs};
use oci_spec::runtime as oci;
use tiffin_proto::guest::{Medium, Mount, Scratch, Source};

use crate::error::unsupported;
use crate::mirror::{self, Watched};
use crate::spec::has_option;

const MIRRORED_PLUGINS: [&str; 4] =
    ["kubernetes.io~configmap", "kubernetes.io~secret", "kubernetes.io~projected", "kubernetes.io~downward-api"];
const EMPTY_DIR_PLUGIN: &str = "kubernetes.io~empty-dir";
/// No volume can have this name.
const SHARED_MEMORY: &str = "dev.shm";

#[derive(Debug, PartialEq)]
enum Kind {
    /// A file or a subPath, which never changes.
    Fixed,
    /// A volume that the kubelet updates.
    Updated,
    TerminationLog,
    /// The whole of this emptyDir, or a subPath of it.
    Scratch {
        name: String,
        directory: PathBuf,
    },
    /// A `VOLUME` of the image, for which the writable layer serves.
    ImageVolume,
}

/// Whose directories the sources may lie in.
pub struct Owner<'a> {
    pub pod_uid: &'a str,
    pub sandbox_id: &'a str,
    pub container_id: &'a str,
}

#[derive(Default)]
pub struct Volumes {
    pub mounts: Vec<Mount>,
    pub watched: Vec<Watched>,
    pub termination_log: Option<TerminationLog>,
}

pub struct TerminationLog {
    pub host: PathBuf,
    pub guest: PathBuf,
}

impl Volumes {
    pub fn new(binds: &[oci::Mount], owner: &Owner) -> Result<Self> {
        let mut volumes = Self::default();
        for bind in binds {
            volumes.add(bind, owner).with_context(|| format!("cannot mount {:?}", bind.destination()))?;
        }
        Ok(volumes)
    }

    fn add(&mut self, bind: &oci::Mount, owner: &Owner) -> Result<()> {
        let (host, destination) = (bind.source().as_deref().context("it has no source")?, bind.destination());
        if has_option(bind, "rshared") {
            return Err(unsupported("mountPropagation: Bidirectional"));
        }
        let source = match classify(host, owner)? {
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
            Kind::Scratch { name, directory } => Source::Scratch(scratch(name, &directory, host)?),
            Kind::ImageVolume => return Ok(()),
        };
        let read_only = has_option(bind, "ro") || has_option(bind, "rro");
        self.mounts.push(Mount { destination: destination.clone(), source, read_only });
        Ok(())
    }
}

fn classify(source: &Path, owner: &Owner) -> Result<Kind> {
    let refuse = |what: &str| Err(unsupported(format!("{what} yet (the source is {source:?})")));
    if let Some((pod, rest)) = below(source, "pods", owner.pod_uid) {
        let volume = |plugin: &str, name: &str| pod.join("volumes").join(plugin).join(name);
        let scratch = |name: &str| Kind::Scratch { name: name.into(), directory: volume(EMPTY_DIR_PLUGIN, name) };
        return match rest[..] {
            ["etc-hosts"] => Ok(Kind::Fixed),
            ["containers", _, _] => Ok(Kind::TerminationLog),
            ["volumes", EMPTY_DIR_PLUGIN, name] => Ok(scratch(name)),
            ["volumes", plugin, _] if MIRRORED_PLUGINS.contains(&plugin) => Ok(Kind::Updated),
            ["volumes", plugin, name, ..] => refuse(&format!("persistent volumes such as {name:?} ({plugin})")),
            ["volume-subpaths", name, _, _] if volume(EMPTY_DIR_PLUGIN, name).exists() => Ok(scratch(name)),
            ["volume-subpaths", name, _, _] if MIRRORED_PLUGINS.iter().any(|plugin| volume(plugin, name).exists()) => {
                Ok(Kind::Fixed)
            }
            _ => refuse("hostPath or persistent volumes"),
        };
    }
    let in_sandbox = below(source, "sandboxes", owner.sandbox_id).map(|(_, rest)| rest);
    let in_container = below(source, "containers", owner.container_id).map(|(_, rest)| rest);
    match (in_sandbox.as_deref(), in_container.as_deref()) {
        (Some(["hostname" | "hosts" | "resolv.conf"]), _) => Ok(Kind::Fixed),
        (Some(["shm"]), _) => Ok(Kind::Scratch { name: SHARED_MEMORY.into(), directory: source.into() }),
        (_, Some(["volumes", _])) => Ok(Kind::ImageVolume),
        _ => refuse("hostPath volumes"),
    }
}

/// Splits `…/<parent>/<name>/rest` into the directory `name` and the parts of the rest.
fn below<'a>(path: &'a Path, parent: &str, name: &str) -> Option<(&'a Path, Vec<&'a str>)> {
    let ending = Path::new(parent).join(name);
    let directory = path.ancestors().find(|ancestor| !name.is_empty() && ancestor.ends_with(&ending))?;
    let rest = path.strip_prefix(directory).ok()?.iter().map(|part| part.to_str().filter(|&part| part != ".."));
    Some((directory, rest.collect::<Option<_>>()?))
}

/// The directory on the host stays empty, but its mount and mode tell what the pod asked for.
fn scratch(name: String, directory: &Path, mounted: &Path) -> Result<Scratch> {
    let metadata = fs::metadata(directory)?;
    let file_system = statfs(directory)?;
    let is_mount = fs::metadata(directory.join(".."))?.dev() != metadata.dev();
    let medium = match file_system.filesystem_type() {
        HUGETLBFS_MAGIC => return Err(unsupported("an emptyDir of huge pages")),
        TMPFS_MAGIC if is_mount => {
            Medium::Memory { bytes: Some(file_system.blocks() * file_system.block_size() as u64).filter(|&n| n > 0) }
        }
        _ => Medium::Disk,
    };
    let sub_path =
        find(directory, &fs::metadata(mounted)?).context("its subPath is not a directory of the emptyDir")?;
    Ok(Scratch { name, medium, access: mirror::access(&metadata), sub_path })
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

    const OWNER: Owner = Owner { pod_uid: "u", sandbox_id: "s", container_id: "c" };

    #[test]
    fn a_source_tells_its_kind() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let empty_dir = "pods/u/volumes/kubernetes.io~empty-dir/work";
        fs::create_dir_all(at(empty_dir)).unwrap();
        fs::create_dir_all(at("pods/u/volumes/kubernetes.io~secret/keys")).unwrap();
        let work = || Kind::Scratch { name: "work".into(), directory: at(empty_dir) };
        for (path, kind) in [
            ("pods/u/etc-hosts", Kind::Fixed),
            ("pods/u/containers/main/1f", Kind::TerminationLog),
            ("pods/u/volumes/kubernetes.io~projected/token", Kind::Updated),
            (empty_dir, work()),
            ("pods/u/volume-subpaths/work/main/0", work()),
            ("pods/u/volume-subpaths/keys/main/1", Kind::Fixed),
            ("sandboxes/s/resolv.conf", Kind::Fixed),
            ("sandboxes/s/shm", Kind::Scratch { name: SHARED_MEMORY.into(), directory: at("sandboxes/s/shm") }),
            ("containers/c/volumes/1f", Kind::ImageVolume),
        ] {
            assert_eq!(classify(&at(path), &OWNER).unwrap(), kind, "{path}");
        }
    }

    #[test]
    fn other_sources_are_refused_by_name() {
        for (path, name) in [
            ("/etc", "hostPath"),
            ("/k/pods/other/volumes/kubernetes.io~secret/keys", "hostPath"),
            ("/k/pods/u/volumes/kubernetes.io~secret/..", "hostPath"),
            ("/k/pods/u/volumes/kubernetes.io~csi/data/mount", "persistent volumes such as \"data\""),
            ("/k/pods/u/volume-subpaths/data/main/0", "hostPath or persistent"),
        ] {
            assert!(classify(Path::new(path), &OWNER).unwrap_err().to_string().contains(name), "{path}");
        }
    }

    #[test]
    fn a_sub_path_is_found_by_its_inode() {
        let volume = tempfile::tempdir().unwrap();
        ["a/b", "c"].iter().for_each(|path| fs::create_dir_all(volume.path().join(path)).unwrap());
        let sub_path = |path| scratch("work".into(), volume.path(), &volume.path().join(path)).map(|s| s.sub_path);
        assert_eq!(sub_path("a/b").unwrap(), Path::new("a/b"));
        assert_eq!(sub_path("").unwrap(), Path::new(""));
        assert!(sub_path("..").is_err());
    }
}
