//! From a snapshot's parts to a template, whose files a pager fills as they are read.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Stdio;

use anyhow::{Context, Result};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
};
use rustix::process::{PidfdFlags, pidfd_open};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{Inventory, Layer, Template};
use tiffin_store::{Machine, Snapshot};
use tokio::process::Command;
use tokio::task::spawn_blocking;

use super::{BLANK_DISK, MEMORY, STATE, check, disk_part, layer_part};
use crate::{Cgroup, Install, random};

/// A snapshot as a file system that is attached nowhere. It lasts while this or any of its files is open, and needs
/// nothing of the process that made it. Its methods block.
pub struct Mount {
    root: OwnedFd,
    pager: Fd,
    snapshot: Snapshot,
}

impl Mount {
    pub fn new(install: &Install, snapshot: Snapshot) -> Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.context("cannot open /dev/fuse, which a restore needs")?;
        let root = mount(&device).context("cannot mount it through FUSE")?;
        let mut pager = Command::new(&install.pager);
        pager.env_clear().stdin(snapshot.pin()?).stdout(device).stderr(Stdio::piped()).process_group(0);
        let pager = pager.spawn().with_context(|| format!("cannot run {}", install.pager.display()))?;
        let (pid, pinned) = (Pid::from_raw(pager.id().context("the pager has gone")? as i32), snapshot.clone());
        let pidfd = Fd::new(pidfd_open(
            rustix::process::Pid::from_raw(pid.as_raw()).context("no process")?,
            PidfdFlags::empty(),
        )?);
        tokio::spawn(async move {
            // Nobody waits for this, which takes an RCU grace period. The process id is ours until the child is reaped.
            if let Ok(Err(error)) = spawn_blocking(move || Cgroup::for_frozen_states()?.adopt(pid)).await {
                eprintln!("a pager stays in this cgroup: {error:#}");
            }
            if let Some(end) = pager.wait_with_output().await.ok().filter(|end| !end.status.success()) {
                eprintln!("a pager has ended with {}: {:?}", end.status, String::from_utf8_lossy(&end.stderr));
            }
            spawn_blocking(move || pinned.unpinned());
        });
        Ok(Self { root, pager: pidfd, snapshot })
    }

    pub fn open(&self, part: &str) -> Result<Fd> {
        let file = openat(&self.root, part, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        file.map(Fd::new).with_context(|| format!("cannot open its {part}"))
    }

    /// Any number of monitors can load it. `on_node` gives the image layers that the node has already.
    pub fn template(&self, on_node: impl Fn(&str) -> Option<Layer>) -> Result<Template> {
        let machine = self.snapshot.description().machine.clone();
        check(&machine)?;
        let Machine { size, boot_memory, layers, volumes, disks, last_disk } = machine;
        let layer = |(slot, id): (usize, &String)| match on_node(id) {
            Some(layer) => Ok(layer),
            // A snapshot's word for what its layer is must not pass for the node's.
            None => Ok(Layer { id: hex::encode(random::<16>()?), file: self.open(&layer_part(slot))? }),
        };
        let disk = |&slot| Ok((slot, self.open(&disk_part(slot))?));
        Ok(Template {
            memory: self.open(MEMORY)?,
            state: self.open(STATE)?,
            disks: disks.values().map(disk).collect::<Result<_>>()?,
            pager: Some(self.pager.clone()),
            inventory: Inventory {
                size,
                boot_memory,
                layers: layers.iter().enumerate().map(layer).collect::<Result<_>>()?,
                volumes,
                disks,
                last_disk,
                blank_disk: self.open(BLANK_DISK)?,
                family: 0,
                snapshot: Some(self.snapshot.id().into()),
            },
        })
    }
}

fn mount(device: &File) -> rustix::io::Result<OwnedFd> {
    let (fuse, fd) = (fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?, device.as_raw_fd().to_string());
    for (key, value) in [("fd", &*fd), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")] {
        fsconfig_set_string(&fuse, key, value)?;
    }
    // Monitors run as other users. They reach only the files that they are handed.
    ["allow_other", "ro"].into_iter().try_for_each(|flag| fsconfig_set_flag(&fuse, flag))?;
    fsconfig_create(&fuse)?;
    fsmount(&fuse, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
}
