//! What a container mounts from the rest of the guest: mirrors of host files, shares, and scratch directories.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{Read, Seek, SeekFrom};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use tiffin_proto::guest::{Medium, Mount, Node, Scratch, Source};

use super::image::Rootfs;
use super::mounts::{Bind, rebind};
use super::{check_name, mirror, seed};
use crate::boot::mount;
use crate::identity::NOTICES;
use crate::process::spawn::Child;
use crate::storage::Storage;

const MIRRORS: &str = "/run/mirrors";
const MEMORY_SCRATCH: &str = "/run/scratch";
const MAX_READ_BYTES: u64 = 16 << 10;

/// Dropping it removes the container's mirrors.
pub struct Volumes {
    mirrors: PathBuf,
    /// Parents come before what is mounted inside them.
    binds: Vec<Bind>,
}

impl Volumes {
    pub fn new(container: &str) -> Result<Self> {
        let volumes = Self { mirrors: Path::new(MIRRORS).join(container), binds: Vec::new() };
        fs::create_dir_all(&volumes.mirrors)?;
        Ok(volumes)
    }

    /// Fills the sources, and changes what `init` has mounted if the container runs.
    pub fn replace(
        &mut self,
        mounts: &[Mount],
        rootfs: &Rootfs,
        storage: &mut Storage,
        init: Option<&Child>,
    ) -> Result<()> {
        let mut binds = vec![Bind { destination: NOTICES.into(), source: NOTICES.into(), read_only: true }];
        for Mount { destination, source, read_only } in mounts {
            let source = match source {
                Source::Mirror(node) => self.fill_mirror(destination, node),
                Source::Scratch(scratch) => prepare_scratch(scratch, storage),
                Source::Share(name) => check_name(name).and_then(|()| storage.share(name, !read_only)),
                Source::ImageVolume => prepare_image_volume(destination, rootfs),
            };
            let source = source.with_context(|| format!("cannot prepare the volume at {}", destination.display()))?;
            binds.push(Bind { destination: destination.clone(), source, read_only: *read_only });
        }
        binds.sort_by_key(|bind| bind.destination.components().count());
        if let Some(init) = init {
            rebind(init, &self.binds, &binds)?;
        }
        for old in mem::replace(&mut self.binds, binds) {
            if old.source.starts_with(&self.mirrors) && !self.binds.iter().any(|new| new.source == old.source) {
                mirror::remove(&old.source)?;
            }
        }
        Ok(())
    }

    pub fn binds(&self) -> &[Bind] {
        &self.binds
    }

    pub fn update_mirror(&self, destination: &Path, node: &Node) -> Result<()> {
        let mirror = self.mirror(destination)?;
        ensure!(mirror == self.mirror_path(destination, node), "{} has changed its type", destination.display());
        mirror::sync(mirror, node).with_context(|| format!("cannot update the volume at {}", destination.display()))
    }

    pub fn read_mirror(&self, destination: &Path) -> Result<Vec<u8>> {
        let (mut file, mut tail) = (File::open(self.mirror(destination)?)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_READ_BYTES)))?;
        file.take(MAX_READ_BYTES).read_to_end(&mut tail)?;
        Ok(tail)
    }

    fn mirror(&self, destination: &Path) -> Result<&Path> {
        let found =
            self.binds.iter().find(|bind| bind.destination == destination && bind.source.starts_with(&self.mirrors));
        Ok(&found.with_context(|| format!("the container has no mirror at {}", destination.display()))?.source)
    }

    fn fill_mirror(&self, destination: &Path, node: &Node) -> Result<PathBuf> {
        ensure!(!matches!(node, Node::Symlink(_)), "a link cannot be mounted");
        let path = self.mirror_path(destination, node);
        mirror::sync(&path, node)?;
        Ok(path)
    }

    /// A clone's mirror takes the place of its source's, under the mount that is already there.
    fn mirror_path(&self, destination: &Path, node: &Node) -> PathBuf {
        self.mirrors.join(file_name((destination, mem::discriminant(node))))
    }
}

impl Drop for Volumes {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.mirrors) {
            eprintln!("tiffin-agent: cannot remove {}: {error}", self.mirrors.display());
        }
    }
}

fn file_name(key: impl Hash) -> String {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key).to_string()
}

fn prepare_image_volume(destination: &Path, rootfs: &Rootfs) -> Result<PathBuf> {
    let path = rootfs.writable.join(file_name(destination));
    if !path.exists() {
        seed::copy(rootfs.path(), destination, &path)?;
    }
    Ok(path)
}

fn prepare_scratch(Scratch { name, medium, access, sub_path }: &Scratch, storage: &mut Storage) -> Result<PathBuf> {
    check_name(name)?;
    let root = match medium {
        Medium::Disk { slot } => storage.lasting_disk(*slot)?.join("data"),
        Medium::Memory { .. } => Path::new(MEMORY_SCRATCH).join(name),
    };
    if !root.exists() {
        fs::create_dir_all(&root)?;
        if let Medium::Memory { bytes } = medium {
            let size = bytes.map_or("size=100%".into(), |bytes| format!("size={bytes}"));
            mount("tmpfs", &root, "tmpfs", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, &size)?;
        }
        mirror::set_access(&root, None, access)?;
    }
    sub_path.components().try_fold(root.clone(), |parent, component| {
        let path = parent.join(component);
        if !path.exists() {
            fs::create_dir(&path)?;
            mirror::set_access(&path, None, access)?;
        }
        let path = path.canonicalize()?;
        ensure!(path.starts_with(&root), "the subPath {} leads out of its volume", sub_path.display());
        Ok(path)
    })
}
