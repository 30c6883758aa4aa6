//! From layers on the image device to a container's root file system.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, umount2};
use tiffin_proto::guest::Layer;

use crate::boot::mount;
use crate::storage::{Disk, Partition};

const DEVICE: &str = "/dev/vdb";
/// Short, since all the layers of an image have to fit in one page of mount options.
const LAYERS: &str = "/l";
const ROOTS: &str = "/run/roots";

/// The slots that are mounted. A slot's contents never change.
#[derive(Default)]
pub struct Image(BTreeSet<u8>);

impl Image {
    /// Returns the layers' directories, as overlayfs takes them.
    pub fn mount(&mut self, layers: &[Layer]) -> Result<String> {
        ensure!(!layers.is_empty(), "the image has no layers");
        let mut directories = Vec::new();
        for layer in layers {
            let directory = format!("{LAYERS}/{}", layer.slot);
            if !self.0.contains(&layer.slot) {
                mount_layer(layer, &directory).with_context(|| format!("cannot mount image layer {}", layer.slot))?;
                self.0.insert(layer.slot);
            }
            // Overlayfs refuses a repeat, which the upper copy hides anyway.
            if !directories.contains(&directory) {
                directories.push(directory);
            }
        }
        Ok(directories.join(":"))
    }
}

fn mount_layer(layer: &Layer, directory: &str) -> Result<()> {
    let partition = Partition::of_slot(DEVICE, layer.slot, layer.offset, layer.length)?;
    mount(&partition.path(), directory, "erofs", MsFlags::MS_RDONLY, "")
}

/// A writable layer on a disk, and the place where it is joined to an image.
pub struct Rootfs {
    path: PathBuf,
    /// For all that the container writes.
    pub writable: PathBuf,
    _disk: Rc<Disk>,
}

impl Rootfs {
    pub fn new(number: u64, disk: Rc<Disk>) -> Result<Self> {
        let writable = disk.path.join(number.to_string());
        let rootfs = Self { path: format!("{ROOTS}/{number}").into(), writable, _disk: disk };
        fs::create_dir_all(&rootfs.path)?;
        for part in ["upper", "work"] {
            fs::create_dir_all(rootfs.writable.join(part)).context("cannot write to the container's disk")?;
        }
        Ok(rootfs)
    }

    pub fn mount(&self, lower: &str) -> Result<()> {
        // The disk is only ever read together with the memory that caches it, so a sync would gain nothing.
        // The layers are file systems of their own, and without `xino` their files would show as on other devices.
        let options =
            format!("lowerdir={lower},upperdir={0}/upper,workdir={0}/work,volatile,xino=on", self.writable.display());
        mount("overlay", &self.path, "overlay", MsFlags::empty(), &options)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Rootfs {
    fn drop(&mut self) {
        // It may never have been mounted.
        let _ = umount2(&self.path, MntFlags::MNT_DETACH);
        let _ = fs::remove_dir(&self.path);
    }
}
