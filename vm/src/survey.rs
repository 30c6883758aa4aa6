//! Looks into a frozen process from outside, to read its memory and disks and to find what has changed in them.
//!
//! Two relatives share a page or a disk block until one of them writes to it. So what has changed follows from where
//! the bytes lie, and none of them has to be read. That also covers the writes of devices, which KVM does not log.

mod disk;
mod memory;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{Layout, Request};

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

/// The result of a comparison with an earlier relative, or else with the files that the family was loaded from.
#[derive(Debug, Default, PartialEq)]
pub struct Comparison {
    /// What may be other than zeros.
    pub data: Vec<Range<u64>>,
    pub unchanged: Vec<Range<u64>>,
}

impl Survey {
    /// What is read through it counts only if the process is alive afterwards.
    pub async fn of(frozen: &mut Frozen) -> Result<Self> {
        let file = File::from(memfd_create("tiffin-layout", MemfdFlags::CLOEXEC)?);
        frozen.control.call(Request::Describe(Fd::new(file.try_clone()?))).await?;
        let length = file.metadata()?.len();
        ensure!(length <= MAX_LAYOUT_BYTES, "its disks are in too many pieces");
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let mut layout: Layout = rmp_serde::from_slice(&bytes).context("the monitor's layout is damaged")?;
        let (inventory, process) = (&frozen.inventory, frozen.process.directory()?);
        ensure!(layout.size == inventory.size, "its VM is in the middle of a resize");
        let disks = inventory.disks.values().map(|slot| {
            Ok((*slot, Disk::open(&process, layout.disks.remove(slot).context("the monitor lacks a disk")?)?))
        });
        Ok(Self { disks: disks.collect::<Result<_>>()?, memory: Memory::open(&process, &layout)?, layout })
    }
}

impl Frozen {
    /// A process that is being killed may lose its pages before it is gone, but it answers no more.
    pub(crate) async fn check_alive(&mut self) -> Result<()> {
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
