//! A VM that stands still, with nothing of the host's: where it comes from, and where a snapshot finds its parts.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{Inventory, Layout, Size, Template};

use crate::bus::Storage;
use crate::disk::{Image, Layered};
use crate::machine::State;
use crate::memory::Memory;

const MAX_STATE_BYTES: u64 = 4 << 20;

pub struct Frozen {
    pub memory: Memory,
    pub state: State,
    pub storage: Storage,
}

impl Frozen {
    pub fn load(template: Template, kvm: Option<Fd>) -> Result<Self> {
        let Template { memory, state, disks, pager, inventory: Inventory { size, boot_memory, layers, .. } } = template;
        let state = State::decode(&state.read_whole(MAX_STATE_BYTES).context("cannot read the state of its devices")?)?;
        ensure!(state.vcpus() == size.vcpus, "its state has {} vCPUs, not {}", state.vcpus(), size.vcpus);
        kvm.map(|kvm| state.check_needs(kvm)).transpose()?;
        let disks = disks.into_iter().map(|(slot, file)| Ok((slot, Layered::new(file.into_inner()?, true)?)));
        let images = (0..).zip(layers).map(|(slot, layer)| Ok((slot, Image(layer.file.into_inner()?))));
        let storage = Storage { disks: disks.collect::<Result<_>>()?, images: images.collect::<Result<_>>()? };
        let mut memory = Memory::load(boot_memory, size.memory, &memory.into_inner()?)?;
        memory.pager = pager;
        Ok(Self { memory, state, storage })
    }

    pub fn describe(&self, file: Fd) -> Result<()> {
        let layout = Layout {
            state: rmp_serde::to_vec_named(&self.state)?,
            size: Size { vcpus: self.state.vcpus(), memory: self.memory.bytes },
            memory_address: self.memory.address(),
            mapped: self.memory.mapped.clone(),
            disks: self.storage.disks.iter().map(|(&slot, disk)| (slot, disk.describe())).collect(),
        };
        let mut output = BufWriter::new(file.into_inner::<File>()?);
        rmp_serde::encode::write(&mut output, &layout)?;
        Ok(output.flush()?)
    }
}
