//! The machine's fixed set of devices, and the addresses at which the guest finds them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use tiffin_proto::Fd;
use vm_memory::GuestMemoryMmap;

use crate::console::{self, Console, ConsoleState};
use crate::disk::{self, Image, Layered, Volume};
use crate::layout::{SERIAL_IRQ, SERIAL_PORTS, VIRTIO, VIRTIO_FIRST_IRQ, VIRTIO_STRIDE};
use crate::virtio::{Balloon, Block, Device, Entropy, Files, Mmio, MmioState, Net, Vsock, VsockState};

/// An edge-triggered line. KVM has taken the interrupt when `raise` returns, so a freeze cannot lose it.
pub struct Interrupt {
    vm: Arc<VmFd>,
    line: u32,
}

impl Interrupt {
    pub fn raise(&self) -> Result<(), kvm_ioctls::Error> {
        self.vm.set_irq_line(self.line, true)?;
        self.vm.set_irq_line(self.line, false)
    }
}

pub struct Bus {
    console: Mutex<Console>,
    pub disks: Slot<Block<Layered>>,
    pub images: Slot<Block<Image>>,
    pub volumes: Slot<Block<Volume>>,
    pub files: Slot<Files>,
    pub net: Slot<Net>,
    vsock: Slot<Vsock>,
    entropy: Slot<Entropy>,
    balloon: Slot<Balloon>,
}

/// A virtio device at its place on the bus.
pub struct Slot<D: ?Sized> {
    pub name: &'static str,
    pub address: u64,
    pub interrupt: Interrupt,
    pub mmio: Mmio<D>,
}

/// The default is a machine that was just switched on.
#[derive(Default, Serialize, Deserialize)]
pub struct BusState {
    console: ConsoleState,
    vsock: VsockState,
    virtio: BTreeMap<String, MmioState>,
}

/// The part of the block devices that is frozen with a VM.
#[derive(Default)]
pub struct Storage {
    pub disks: disk::Slots<Layered>,
    pub images: disk::Slots<Image>,
}

/// What the devices stand on.
pub struct Backends {
    pub storage: Storage,
    pub tap: Option<Fd>,
    pub console: Fd,
    pub agent: Fd,
    pub files: Fd,
}

impl Bus {
    pub fn new(vm: &Arc<VmFd>, memory: &'static GuestMemoryMmap, state: &BusState, host: Backends) -> Result<Self> {
        let mut slots = Slots { vm, memory, state, taken: 0 };
        let serial_interrupt = Interrupt { vm: vm.clone(), line: SERIAL_IRQ };
        Ok(Self {
            console: Mutex::new(console::open(&state.console, serial_interrupt, host.console.into_inner()?)?),
            disks: slots.take("disks", Block(host.storage.disks))?,
            images: slots.take("images", Block(host.storage.images))?,
            volumes: slots.take("volumes", Block(disk::Slots::new()))?,
            files: slots.take("files", Files::new(host.files.into_inner()?))?,
            net: slots.take("net", Net::new(host.tap.map(Fd::into_inner).transpose()?))?,
            vsock: slots.take("vsock", Vsock::new(&state.vsock, host.agent.into_inner()?))?,
            entropy: slots.take("entropy", Entropy)?,
            balloon: slots.take("balloon", Balloon)?,
        })
    }

    /// In the order of their addresses.
    pub fn virtio(&self) -> [&Slot<dyn Device>; 8] {
        [&self.disks, &self.images, &self.volumes, &self.files, &self.net, &self.vsock, &self.entropy, &self.balloon]
    }

    pub fn save(&self) -> BusState {
        BusState {
            console: ConsoleState(lock(&self.console).state()),
            vsock: self.vsock.mmio.with_device(|vsock| vsock.save()),
            virtio: self.virtio().iter().map(|slot| (slot.name.to_owned(), slot.mmio.save())).collect(),
        }
    }

    /// Closes everything else.
    pub fn into_storage(self) -> Storage {
        Storage { disks: self.disks.mmio.into_device().0, images: self.images.mmio.into_device().0 }
    }

    pub fn kernel_arguments(&self) -> String {
        let describe = |slot: &Slot<_>| format!("virtio_mmio.device=4K@{:#x}:{}", slot.address, slot.interrupt.line);
        self.virtio().map(describe).join(" ")
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some(slot) = self.slot_at(address) {
            slot.mmio.read(address - slot.address, data);
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some(slot) = self.slot_at(address) {
            slot.mmio.write(address - slot.address, data);
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match data {
            [byte] if SERIAL_PORTS.contains(&port) => {
                *byte = lock(&self.console).read((port - SERIAL_PORTS.start) as u8)
            }
            _ => data.fill(0xff),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let [byte] = data
            && SERIAL_PORTS.contains(&port)
        {
            // A log that cannot be written is no reason to stop the guest.
            let _ = lock(&self.console).write((port - SERIAL_PORTS.start) as u8, *byte);
        }
    }

    fn slot_at(&self, address: u64) -> Option<&Slot<dyn Device>> {
        self.virtio().get((address.checked_sub(VIRTIO)? / VIRTIO_STRIDE) as usize).copied()
    }
}

struct Slots<'a> {
    vm: &'a Arc<VmFd>,
    memory: &'static GuestMemoryMmap,
    state: &'a BusState,
    taken: u32,
}

impl Slots<'_> {
    fn take<D: Device>(&mut self, name: &'static str, device: D) -> Result<Slot<D>> {
        let index = self.taken;
        self.taken += 1;
        Ok(Slot {
            name,
            address: VIRTIO + u64::from(index) * VIRTIO_STRIDE,
            interrupt: Interrupt { vm: self.vm.clone(), line: VIRTIO_FIRST_IRQ + index },
            mmio: Mmio::new(device, self.memory, self.state.virtio.get(name))
                .with_context(|| format!("cannot set up the {name} device"))?,
        })
    }
}

/// A panic ends the process, so no lock is ever poisoned.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
