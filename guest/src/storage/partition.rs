//! A slot of one of the host's block devices, as a device of its own.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;

const ADD: i32 = 1;
const REMOVE: i32 = 2;
const RESIZE: i32 = 3;
const NUMBERS: Range<i32> = 1..256;

/// The kernel's `blkpg_ioctl_arg`.
#[repr(C)]
struct Request<'a> {
    operation: i32,
    flags: i32,
    length: i32,
    extent: &'a Extent,
}

/// The kernel's `blkpg_partition`.
#[repr(C)]
struct Extent {
    start: u64,
    length: u64,
    number: i32,
    unused_names: [u8; 128],
}

nix::ioctl_write_ptr_bad!(change_partition, nix::request_code_none!(0x12, 105), Request);

pub struct Partition {
    device: &'static str,
    number: i32,
}

impl Partition {
    /// For a device whose slots each have their own number. It may be there already.
    pub fn of_slot(device: &'static str, slot: u8, start: u64, length: u64) -> Result<Self> {
        let partition = Self { device, number: i32::from(slot) + 1 };
        match partition.change(ADD, start, length)? {
            Err(Errno::EBUSY) => partition.change(RESIZE, start, length)?,
            added => added,
        }?;
        Ok(partition)
    }

    /// Takes the first number that is free.
    pub fn add(device: &'static str, start: u64, length: u64) -> Result<Self> {
        for partition in NUMBERS.map(|number| Self { device, number }) {
            match partition.change(ADD, start, length)? {
                Err(Errno::EBUSY) => {}
                added => return Ok(added.map(|()| partition)?),
            }
        }
        anyhow::bail!("{device} has no free partition")
    }

    pub fn remove(&self) -> Result<()> {
        Ok(self.change(REMOVE, 0, 0)??)
    }

    pub fn path(&self) -> String {
        format!("{}{}", self.device, self.number)
    }

    fn change(&self, operation: i32, start: u64, length: u64) -> Result<nix::Result<()>> {
        let extent = Extent { start, length, number: self.number, unused_names: [0; _] };
        let request = Request { operation, flags: 0, length: size_of::<Extent>() as i32, extent: &extent };
        let device = File::open(self.device).with_context(|| format!("cannot open {}", self.device))?;
        // SAFETY: both structures have the layout that the call reads, and outlive it.
        Ok(unsafe { change_partition(device.as_raw_fd(), &request) }.map(drop))
    }
}
