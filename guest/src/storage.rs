//! What the host stores for the pod: writable disks, shared directories, and the node's block devices.

mod partition;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sys::stat::{major, minor};
use nix::unistd::syncfs;
use tiffin_proto::guest::{Answer, Layer, SHARES_TAG};
use tiffin_proto::monitor::DISK_SLOT_BYTES;

pub use self::partition::Partition;
use crate::boot::mount;

const DISK_DEVICE: &str = "/dev/vda";
const VOLUME_DEVICE: &str = "/dev/vdc";
const DISKS: &str = "/disks";
const SHARES: &str = "/run/shares";
/// The most that the file server gives in one round trip.
const SHARES_READ_AHEAD_KIB: &str = "1024";

nix::ioctl_none!(forget_cached_blocks, 0x12, 97);

#[derive(Default)]
pub struct Storage {
    disks: BTreeMap<u32, Weak<Disk>>,
    /// Those that outlive their containers.
    kept: BTreeMap<u32, Rc<Disk>>,
    shares: Option<File>,
    shares_are_written: bool,
    volumes: BTreeMap<u8, File>,
}

/// A file system in a slot of the disk device. Dropping it unmounts it.
pub struct Disk {
    pub path: PathBuf,
    partition: Partition,
}

impl Storage {
    pub fn disk(&mut self, slot: u32) -> Result<Rc<Disk>> {
        self.disks.retain(|_, disk| disk.strong_count() > 0);
        if let Some(disk) = self.disks.get(&slot).and_then(Weak::upgrade) {
            return Ok(disk);
        }
        let partition = Partition::add(DISK_DEVICE, u64::from(slot) * DISK_SLOT_BYTES, DISK_SLOT_BYTES)?;
        let disk = Rc::new(Disk { path: format!("{DISKS}/{slot}").into(), partition });
        let options = "discard,noinit_itable,no_prefetch_block_bitmaps";
        mount(&disk.partition.path(), &disk.path, "ext4", MsFlags::MS_NOATIME, options)?;
        self.disks.insert(slot, Rc::downgrade(&disk));
        Ok(disk)
    }

    /// A disk that stays for as long as the pod.
    pub fn lasting_disk(&mut self, slot: u32) -> Result<&Path> {
        let disk = self.disk(slot)?;
        Ok(&self.kept.entry(slot).or_insert(disk).path)
    }

    pub fn share(&mut self, name: &str, writable: bool) -> Result<PathBuf> {
        if self.shares.is_none() {
            mount(SHARES_TAG, SHARES, "virtiofs", MsFlags::MS_NODEV, "")?;
            let device = self.shares.insert(File::open(SHARES)?).metadata()?.dev();
            let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device));
            fs::write(setting, SHARES_READ_AHEAD_KIB)?;
        }
        self.shares_are_written |= writable;
        Ok(Path::new(SHARES).join(name))
    }

    pub fn add_volume(&mut self, place: Layer) -> Result<Answer> {
        let device = File::open(Partition::of_slot(VOLUME_DEVICE, place.slot, place.offset, place.length)?.path())?;
        // A clone has its source's cache, and perhaps another device.
        // SAFETY: the call takes no argument.
        unsafe { forget_cached_blocks(device.as_raw_fd()) }?;
        let number = device.metadata()?.rdev();
        self.volumes.insert(place.slot, device);
        Ok(Answer::Device { major: major(number) as u32, minor: minor(number) as u32 })
    }

    /// Writes back what is bound for the node's volumes. Every clone would otherwise write it again, later.
    pub fn flush(&self) -> Result<()> {
        self.shares.iter().filter(|_| self.shares_are_written).try_for_each(syncfs).context("cannot flush a volume")?;
        self.volumes.values().try_for_each(File::sync_data).context("cannot flush a block device")
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // It may never have been mounted, and a process of another container may still have a file open.
        let _ = umount2(&self.path, MntFlags::MNT_DETACH);
        let _ = fs::remove_dir(&self.path);
        let _ = self.partition.remove();
    }
}
