//! The registers of one device (virtio 1.2, section 4.2.2).

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;

use anyhow::{Result, ensure};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::ring::{RING_SIZE, RingState};
use super::{Cause, Device, Ring};
use crate::bus::lock;

const TRANSPORT_FEATURES: [u32; 3] = [VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC];

pub struct Mmio<D: ?Sized> {
    /// One for all queues. It is watched for edges, and never read.
    doorbell: EventFd,
    inner: Mutex<Inner<D>>,
}

struct Inner<D: ?Sized> {
    registers: Registers,
    rings: Vec<Ring>,
    /// A guest can reset and break a device without end, and only the first time is reported.
    has_failed: bool,
    device: D,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    offered_word: u32,
    accepted_word: u32,
    event_index: bool,
    selected_queue: u32,
}

#[derive(Serialize, Deserialize)]
pub struct MmioState {
    registers: Registers,
    rings: Vec<RingState>,
}

impl<D: Device> Mmio<D> {
    pub fn new(device: D, memory: &'static GuestMemoryMmap, state: Option<&MmioState>) -> Result<Self> {
        let queues = device.describe().queues;
        ensure!(state.is_none_or(|state| state.rings.len() == queues), "the saved state has other queues");
        let rings = (0..queues).map(|index| Ring::new(memory, state.map(|state| &state.rings[index])));
        let registers = state.map(|state| state.registers).unwrap_or_default();
        let inner = Inner { registers, rings: rings.collect::<Result<_>>()?, has_failed: false, device };
        Ok(Self { doorbell: EventFd::new(EFD_NONBLOCK)?, inner: Mutex::new(inner) })
    }

    pub fn into_device(self) -> D {
        self.inner.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner).device
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    /// Reports the doorbell to `events` as `guest`, and the device's host side as `host`.
    pub fn connect(&self, vm: &VmFd, address: u64, events: &Epoll, guest: u64, host: u64) -> Result<()> {
        let device = &lock(&self.inner).device;
        if device.describe().busy {
            let notify = IoEventAddress::Mmio(address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY));
            vm.register_ioevent(&self.doorbell, &notify, NoDatamatch)?;
        }
        let readable = EpollFlags::EPOLLET | EpollFlags::EPOLLIN;
        // SAFETY: the doorbell is open, and outlives this borrow.
        events.add(unsafe { BorrowedFd::borrow_raw(self.doorbell.as_raw_fd()) }, EpollEvent::new(readable, guest))?;
        device.host().iter().try_for_each(|fd| watch_host(*fd, events, host))?;
        // The guest may have rung just before it was frozen.
        self.ring_doorbell();
        Ok(())
    }

    pub fn with_device<T>(&self, work: impl FnOnce(&mut D) -> T) -> T {
        work(&mut lock(&self.inner).device)
    }

    /// For a guest whose RAM has grown.
    pub fn set_memory(&self, memory: &'static GuestMemoryMmap) {
        lock(&self.inner).rings.iter_mut().for_each(|ring| ring.memory = memory);
    }

    pub fn wants_retry(&self) -> bool {
        let inner = lock(&self.inner);
        inner.is_live() && inner.device.wants_retry()
    }

    pub fn save(&self) -> MmioState {
        let inner = lock(&self.inner);
        MmioState { registers: inner.registers, rings: inner.rings.iter().map(Ring::save).collect() }
    }

    /// Gives the device a turn, and says whether the guest is owed an interrupt.
    pub fn process(&self, cause: Cause) -> Result<bool> {
        let inner = &mut *lock(&self.inner);
        if !inner.is_live() {
            return Ok(false);
        }
        let begun = inner.rings.iter_mut().try_for_each(Ring::begin_turn);
        if let Err(error) = begun.and_then(|()| inner.device.process(&mut inner.rings, cause)) {
            inner.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            return if std::mem::replace(&mut inner.has_failed, true) { Ok(false) } else { Err(error) };
        }
        if inner.rings.iter().any(Ring::cut_short) {
            self.ring_doorbell();
        }
        Ok(inner.rings.iter().any(Ring::needs_interrupt))
    }

    /// `data` comes zeroed.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let offset = offset as u32;
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = lock(&self.inner).device.config();
            data.iter_mut().zip(config.into_iter().skip(start as usize)).for_each(|(to, from)| *to = from);
        } else if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            *data = match offset {
                // The line is not shared and no configuration ever changes, so an interrupt has one
                // meaning. This needs no state, and does not wait for a device that is at work.
                VIRTIO_MMIO_INTERRUPT_STATUS => VIRTIO_MMIO_INT_VRING,
                _ => lock(&self.inner).read(offset),
            }
            .to_le_bytes();
        }
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        match offset as u32 {
            VIRTIO_MMIO_INTERRUPT_ACK => {}
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring_doorbell(),
            VIRTIO_MMIO_STATUS => {
                lock(&self.inner).set_status(value);
                self.ring_doorbell();
            }
            register => lock(&self.inner).write(register, value),
        }
    }

    fn ring_doorbell(&self) {
        // Fails only once it has rung 2^64 times.
        let _ = self.doorbell.write(1);
    }
}

impl<D: Device + ?Sized> Inner<D> {
    fn is_live(&self) -> bool {
        self.registers.status & (VIRTIO_CONFIG_S_DRIVER_OK | VIRTIO_CONFIG_S_NEEDS_RESET) == VIRTIO_CONFIG_S_DRIVER_OK
    }

    fn read(&self, register: u32) -> u32 {
        let description = self.device.describe();
        let ring = self.rings.get(self.registers.selected_queue as usize);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => description.kind,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let features = description.features.iter().chain(&TRANSPORT_FEATURES);
                features.filter(|&bit| bit / 32 == self.registers.offered_word).map(|bit| 1 << (bit % 32)).sum()
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |_| RING_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(|ring| ring.queue.ready()).into(),
            VIRTIO_MMIO_STATUS => self.registers.status,
            _ => 0,
        }
    }

    fn set_status(&mut self, status: u32) {
        if status == 0 {
            self.registers = Registers::default();
            self.rings.iter_mut().for_each(|ring| ring.queue.reset());
        }
        self.registers.status |= status;
    }

    fn write(&mut self, register: u32, value: u32) {
        let registers = &mut self.registers;
        // A queue that is in use keeps its shape.
        let ring = self.rings.get_mut(registers.selected_queue as usize);
        match (register, ring.map(|ring| &mut ring.queue).filter(|queue| !queue.ready())) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => registers.offered_word = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => registers.accepted_word = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _) if registers.accepted_word == 0 => {
                registers.event_index = value & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
            }
            (VIRTIO_MMIO_QUEUE_SEL, _) => registers.selected_queue = value,
            (VIRTIO_MMIO_QUEUE_NUM, Some(queue)) => queue.set_size(value as u16),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, Some(queue)) => queue.set_desc_table_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_DESC_HIGH, Some(queue)) => queue.set_desc_table_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, Some(queue)) => queue.set_avail_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, Some(queue)) => queue.set_avail_ring_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_USED_LOW, Some(queue)) => queue.set_used_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_USED_HIGH, Some(queue)) => queue.set_used_ring_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_READY, Some(queue)) => {
                queue.set_event_idx(registers.event_index);
                queue.set_ready(value == 1);
            }
            _ => {}
        }
    }
}

pub fn watch_host(fd: BorrowedFd, events: &Epoll, token: u64) -> nix::Result<()> {
    events.add(fd, EpollEvent::new(EpollFlags::EPOLLET | EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT, token))
}
