//! Looks into a frozen process from outside, to read its memory and disks and to find what has changed in them.
//!
//! Two relatives share a page or a disk block until one of them writes to it. So what has changed follows from where
//! the bytes lie, and none of them has to be read. That also covers the writes of devices, which KVM does not log.

mod disk;
mod memory;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{Inventory, Layout, Request};

pub use self::disk::Disk;
pub use self::memory::Memory;
use crate::Frozen;

const MAX_LAYOUT_BYTES: u64 = 256 << 20;

pub struct Survey {
    /// Without its disks.
    pub layout: Layout,
    pub memory: Memory,
    pub disks: BTreeMap<u32, Disk>,
}

pub struct Changes {
    pub memory: Comparison,
    pub disks: BTreeMap<u32, Comparison>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Comparison {
    /// What may be other than zeros.
    pub data: Vec<Range<u64>>,
    pub unchanged: Vec<Range<u64>>,
}

impl Survey {
    /// What is read through it counts only if the process is alive afterwards.
    pub async fn of(frozen: &mut Frozen) -> Result<Self> {
        let file = Fd::new(memfd_create("tiffin-layout", MemfdFlags::CLOEXEC)?);
        frozen.control.call(Request::Describe(file.clone())).await?;
        let (inventory, process) = (frozen.inventory.clone(), frozen.process.directory()?);
        // A disk can be in millions of pieces.
        tokio::task::spawn_blocking(move || Self::read(file, &inventory, &process)).await?
    }

    fn read(layout: Fd, inventory: &Inventory, process: &File) -> Result<Self> {
        let bytes = layout.read_whole(MAX_LAYOUT_BYTES).context("cannot read the layout of its disks")?;
        let mut layout: Layout = rmp_serde::from_slice(&bytes).context("the monitor's layout is damaged")?;
        ensure!(layout.size == inventory.size, "its VM is in the middle of a resize");
        let disks = inventory.disks.values().map(|slot| {
            Ok((*slot, Disk::open(process, layout.disks.remove(slot).context("the monitor lacks a disk")?)?))
        });
        Ok(Self { disks: disks.collect::<Result<_>>()?, memory: Memory::open(process, &layout)?, layout })
    }

    /// With an earlier relative, or else with the files that the family was loaded from. It blocks.
    pub fn compare(&self, earlier: Option<&Self>) -> Result<Changes> {
        // A disk that the earlier state lacks is not in its snapshot either.
        let disks =
            self.disks.iter().map(|(slot, disk)| (*slot, disk.compare(earlier.and_then(|it| it.disks.get(slot)))));
        Ok(Changes { memory: self.memory.compare(earlier.map(|it| &it.memory))?, disks: disks.collect() })
    }
}

impl Frozen {
    /// A process that is being killed may lose its pages before it is gone, but it answers no more.
    pub async fn check_alive(&mut self) -> Result<()> {
        self.control.call(Request::Ping).await.context("the frozen state was lost")
    }
}

/// It never waits, whatever kind of file a hostile monitor has named.
fn open(process: &File, path: &str) -> Result<File> {
    let file = openat(process, path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    let file = File::from(file.with_context(|| format!("cannot open the monitor's {path} in /proc"))?);
    ensure!(file.metadata()?.is_file(), "the monitor's {path} is not a file");
    Ok(file)
}
