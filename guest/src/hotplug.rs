//! RAM and vCPUs that the host has added to the running VM.

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;

use anyhow::{Context, Result};

const MEMORY: &str = "/sys/devices/system/memory";

pub fn grow(memory: Range<u64>, vcpus: u8) -> Result<()> {
    let block = usize::from_str_radix(fs::read_to_string(format!("{MEMORY}/block_size_bytes"))?.trim(), 16)?;
    for address in memory.step_by(block) {
        match fs::write(format!("{MEMORY}/probe"), format!("{address:#x}")) {
            // An earlier try got this far.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            added => added.with_context(|| format!("the guest cannot add the RAM at {address:#x}"))?,
        }
    }
    (1..vcpus).try_for_each(|id| {
        let started = fs::write(format!("/sys/devices/system/cpu/cpu{id}/online"), "1");
        started.with_context(|| format!("the guest cannot start vCPU {id}"))
    })
}
