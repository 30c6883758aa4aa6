//! What can be added to a running VM: a tap, image layers, disks, the node's block devices, RAM and vCPUs.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tiffin_proto::monitor::*;
use tiffin_proto::{Fd, guest};

use super::{State, Vm, in_time, open_kvm};
use crate::disks::{SPARE, TopLayer};

impl Vm {
    /// For a VM that was thawed without one.
    pub async fn plug(&self, tap: Fd) -> Result<()> {
        self.state.lock().await.change(Change::Plug(tap)).await
    }

    /// Attaches those that the guest does not have yet, and says where each lies on the image device.
    pub async fn attach(&self, layers: Vec<Layer>) -> Result<Vec<guest::Layer>> {
        let mut state = self.state.lock().await;
        let mut placed = Vec::new();
        for layer in layers {
            let length = rustix::fs::fstat(&layer.file)?.st_size as u64;
            ensure!(length <= IMAGE_SLOT_BYTES, "an image layer is larger than {} GiB", IMAGE_SLOT_BYTES >> 30);
            let (known, file) = (state.inventory.layers.len(), layer.file.clone());
            let slot = slot_of(&mut state.inventory.layers, layer, |it| &it.id, IMAGE_SLOTS, "different image layers")?;
            if usize::from(slot) == known {
                state.change(Change::AddImage { slot, file }).await?;
            }
            placed.push(guest::Layer { slot, offset: u64::from(slot) * IMAGE_SLOT_BYTES, length });
        }
        Ok(placed)
    }

    /// Gives a block device of the node to the guest, in the place of any other of this name. Gives its numbers there.
    pub async fn attach_volume(&self, name: &str, mut device: File) -> Result<(u32, u32)> {
        let length = device.seek(SeekFrom::End(0))?;
        ensure!(length <= VOLUME_SLOT_BYTES, "it is larger than {} TiB", VOLUME_SLOT_BYTES >> 40);
        let mut state = self.state.lock().await;
        let slot = slot_of(&mut state.inventory.volumes, name.into(), |it| it, VOLUME_SLOTS, "block devices")?;
        state.change(Change::SetVolume { slot, device: Fd::new(device) }).await?;
        in_time(self.agent.add_volume(guest::Layer { slot, offset: u64::from(slot) * VOLUME_SLOT_BYTES, length })).await
    }

    /// The slot of the writable disk with this name, which is made if need be. Its writes go to `directory` from now on.
    pub async fn disk(&self, name: &str, directory: &Path) -> Result<u32> {
        let state = &mut *self.state.lock().await;
        let Inventory { disks, last_disk, blank_disk, .. } = &mut state.inventory;
        let Some(slot) = disks.get(name).copied().or_else(|| disks.remove(SPARE)) else {
            ensure!(disks.len() < MAX_DISKS, "a pod can have at most {MAX_DISKS} containers and emptyDir volumes");
            ensure!(*last_disk + 1 < DISK_SLOTS, "the pod has started too many containers");
            let (slot, base, layer) = (*last_disk + 1, blank_disk.clone(), TopLayer::first_in(directory)?);
            *last_disk = slot;
            disks.insert(name.into(), slot);
            let top = state.tops.entry(slot).or_insert(layer).top.clone();
            return state.change(Change::AddDisk { slot, base, top }).await.map(|()| slot);
        };
        disks.insert(name.into(), slot);
        let present = state.tops.get_mut(&slot).context("the disk has no top layer")?;
        if present.directory().as_deref() != Some(directory) {
            let next = TopLayer::first_in(directory)?;
            let seal = present.seal_for(&next)?;
            *present = next;
            state.change(Change::MoveDisk { slot, seal }).await?;
        }
        Ok(slot)
    }

    /// Frees its space on the node, whether or not the guest has let go of it.
    pub async fn remove_disk(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock().await;
        let Some(slot) = state.inventory.disks.remove(name) else { return Ok(()) };
        state.tops.remove(&slot);
        state.change(Change::RemoveDisk { slot }).await
    }

    /// The size after [`Self::grow`]. A VM never shrinks.
    pub async fn grown(&self, wanted: Size) -> Size {
        grown(self.state.lock().await.inventory.size, wanted)
    }

    pub async fn grow(&self, wanted: Size) -> Result<()> {
        let mut state = self.state.lock().await;
        let Inventory { size: present, boot_memory, .. } = state.inventory;
        let size = grown(present, wanted);
        if size != present {
            state.change(Change::Grow { size, kvm: open_kvm()? }).await?;
            let memory = high_memory(boot_memory, present.memory).end..high_memory(boot_memory, size.memory).end;
            self.agent.grow(memory, size.vcpus).await?;
            // Only now, so that another try repeats both steps.
            state.inventory.size = size;
        }
        Ok(())
    }
}

impl State {
    async fn change(&mut self, change: Change) -> Result<()> {
        self.control.call(Request::Change(change)).await
    }
}

/// Finds the one of this name in the list, or adds it.
fn slot_of<T>(list: &mut Vec<T>, new: T, name: fn(&T) -> &str, most: u8, things: &str) -> Result<u8> {
    let slot = list.iter().position(|known| name(known) == name(&new)).unwrap_or(list.len());
    ensure!(slot < most.into(), "a pod can have at most {most} {things}");
    if slot == list.len() {
        list.push(new);
    }
    Ok(slot as u8)
}

/// Linux adds RAM in blocks, which are larger in a very large guest.
fn grown(present: Size, wanted: Size) -> Size {
    let block = if present.memory < 60 << 30 { 128 << 20 } else { 2 << 30 };
    let added = wanted.memory.saturating_sub(present.memory).next_multiple_of(block);
    Size { vcpus: present.vcpus.max(wanted.vcpus), memory: present.memory + added }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_grows_by_whole_blocks_and_never_shrinks() {
        let size = |vcpus, mib: u64| Size { vcpus, memory: mib << 20 };
        assert_eq!(grown(size(2, 224), size(1, 640)), size(2, 736));
        assert_eq!(grown(size(1, 736), size(3, 224)), size(3, 736));
        assert_eq!(grown(size(1, 65_536), size(1, 65_538)), size(1, 67_584));
    }
}
