//! From layers on the image device to a container's root file system.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, umount2};
use tiffin_proto::guest::Layer;

use crate::boot::{DISK, mount};

const DEVICE: &str = "/dev/vdb";
/// Short, since all the layers of an image have to fit in one page of mount options.
const LAYERS: &str = "/l";
const ROOTS: &str = "/run/roots";

/// The kernel's `blkpg_ioctl_arg`.
#[repr(C)]
struct PartitionRequest<'a> {
    operation: i32,
    flags: i32,
    length: i32,
    partition: &'a Partition,
}

/// The kernel's `blkpg_partition`.
#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: i32,
    unused_names: [u8; 128],
}

const ADD_PARTITION: i32 = 1;
nix::ioctl_write_ptr_bad!(change_partition, nix::request_code_none!(0x12, 105), PartitionRequest);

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
    let number = i32::from(layer.slot) + 1;
    let partition = Partition { start: layer.offset, length: layer.length, number, unused_names: [0; _] };
    let length = size_of::<Partition>() as i32;
    let request = PartitionRequest { operation: ADD_PARTITION, flags: 0, length, partition: &partition };
    let device = File::open(DEVICE)?;
    // SAFETY: both structures have the layout that the call reads, and outlive it.
    match unsafe { change_partition(device.as_raw_fd(), &request) } {
        // An earlier attempt got this far.
        Ok(_) | Err(Errno::EBUSY) => mount(&format!("{DEVICE}{number}"), directory, "erofs", MsFlags::MS_RDONLY, ""),
        Err(error) => Err(error.into()),
    }
}

/// A writable layer on the disk, which dropping it removes, and the place where it is joined to an image.
pub struct Rootfs {
    path: PathBuf,
    writable: String,
}

impl Rootfs {
    pub fn new(number: u64) -> Result<Self> {
        let rootfs = Self { path: format!("{ROOTS}/{number}").into(), writable: format!("{DISK}/containers/{number}") };
        fs::create_dir_all(&rootfs.path)?;
        for part in ["upper", "work"] {
            fs::create_dir_all(Path::new(&rootfs.writable).join(part)).context("cannot write to the pod's disk")?;
        }
        Ok(rootfs)
    }

    pub fn mount(&self, lower: &str) -> Result<()> {
        // The disk is only ever read together with the memory that caches it, so a sync would gain nothing.
        let options = format!("lowerdir={lower},upperdir={0}/upper,workdir={0}/work,volatile", self.writable);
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
        if let Err(error) = fs::remove_dir_all(&self.writable).and_then(|()| fs::remove_dir(&self.path)) {
            eprintln!("tiffin-agent: cannot remove {}: {error}", self.writable);
        }
    }
}
