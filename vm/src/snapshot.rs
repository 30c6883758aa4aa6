//! The parts of a stored snapshot that hold its VM.

mod mount;
mod save;

use anyhow::{Result, ensure};
use tiffin_proto::monitor::{DISK_SLOTS, IMAGE_SLOTS, MAX_DISKS, VOLUME_SLOTS};
use tiffin_store::Machine;

pub use self::mount::Mount;
pub use self::save::{Base, add_file};

const MEMORY: &str = "memory";
const STATE: &str = "state";
const BLANK_DISK: &str = "blank-disk";
/// A template travels in one message, with a descriptor for each.
const MAX_LAYERS_AND_DISKS: usize = 245;

/// The monitor checks the rest.
fn check(machine: &Machine) -> Result<()> {
    let Machine { layers, volumes, disks, last_disk, .. } = machine;
    ensure!(
        layers.len() + disks.len() <= MAX_LAYERS_AND_DISKS,
        "a snapshot holds at most {MAX_LAYERS_AND_DISKS} image layers, containers and emptyDir volumes"
    );
    let fits = layers.len() <= IMAGE_SLOTS.into() && volumes.len() <= VOLUME_SLOTS.into() && disks.len() <= MAX_DISKS;
    let has_slots = *last_disk < DISK_SLOTS && disks.values().all(|slot| slot <= last_disk);
    ensure!(fits && has_slots, "it names a disk or a device that no VM has");
    Ok(())
}

fn layer_part(slot: usize) -> String {
    format!("layer {slot}")
}

fn disk_part(slot: u32) -> String {
    format!("disk {slot}")
}
