//! A running VM: KVM, the vCPU threads, and the loop that serves the devices.
//!
//! Devices work only inside [`Machine::run_until_readable`], and finish each request that they take.
//! So outside it, with the vCPUs parked, nothing is in flight.

use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_clock_data, kvm_irqchip, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use serde::{Deserialize, Serialize};
use tiffin_proto::Fd;
use tiffin_proto::monitor::Size;
use vm_memory::{GuestMemory, GuestMemoryRegion};

use crate::bus::{Backends, Bus, BusState};
use crate::cpu::{MAX_VCPUS, Vcpu, VcpuState, VcpuThread};
use crate::disk::{Images, Layered};
use crate::memory::Memory;
use crate::virtio::Cause;
use crate::{boot, layout};

/// Event tokens: a device's index, with this bit if its host side is the cause.
const FROM_HOST: u64 = 1 << 32;
const CONTROL: u64 = u64::MAX;
const RETRY_MILLISECONDS: u8 = 10;

pub struct Machine {
    pub bus: Arc<Bus>,
    memory: Memory,
    vm: Arc<VmFd>,
    threads: Vec<VcpuThread>,
    events: Epoll,
}

/// All of a VM but its memory and disks.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub memory_bytes: u64,
    clock: kvm_clock_data,
    interrupt_controllers: [kvm_irqchip; 3],
    vcpus: Vec<VcpuState>,
    bus: BusState,
}

impl Machine {
    pub fn boot(size: Size, kernel: File, initrd: File, kvm: Fd, host: Backends) -> Result<Self> {
        ensure!((1..=MAX_VCPUS).contains(&size.vcpus), "a VM has 1 to {MAX_VCPUS} vCPUs, not {}", size.vcpus);
        let kvm = open_kvm(kvm)?;
        let mut machine = Self::assemble(&kvm, Memory::new(size.memory)?, &BusState::default(), host)?;
        let vcpus =
            (0..size.vcpus).map(|id| Vcpu::new(&kvm, &machine.vm, id, size.vcpus)).collect::<Result<Vec<_>>>()?;
        boot::prepare(machine.memory.guest, &vcpus[0].fd, size.vcpus, kernel, initrd, &machine.bus.kernel_arguments())?;
        machine.start(vcpus)?;
        Ok(machine)
    }

    /// Builds a new KVM VM over memory that this process already has.
    pub fn thaw(memory: Memory, state: &State, kvm: Fd, host: Backends) -> Result<Self> {
        ensure!((1..=MAX_VCPUS.into()).contains(&state.vcpus.len()), "the state has {} vCPUs", state.vcpus.len());
        let mut machine = Self::assemble(&open_kvm(kvm)?, memory, &state.bus, host)?;
        let vm = &machine.vm;
        let vcpus = (0..).zip(&state.vcpus).map(|(id, vcpu)| Vcpu::restore(vm, id, vcpu));
        let vcpus = vcpus.collect::<Result<_>>().context("cannot restore a vCPU")?;
        state.interrupt_controllers.iter().try_for_each(|chip| vm.set_irqchip(chip))?;
        // Without flags the clock goes on from where it stopped: frozen time does not count.
        vm.set_clock(&kvm_clock_data { clock: state.clock.clock, ..Default::default() })?;
        machine.start(vcpus)?;
        Ok(machine)
    }

    fn assemble(kvm: &Kvm, memory: Memory, state: &BusState, host: Backends) -> Result<Self> {
        let vm = Arc::new(kvm.create_vm().context("KVM cannot create a VM")?);
        for (slot, region) in (0..).zip(memory.guest.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, and stay mapped until the process exits.
            unsafe { vm.set_user_memory_region(region) }.context("KVM refuses the guest's RAM")?;
        }
        vm.set_tss_address(layout::TSS)?;
        vm.create_irq_chip()?;

        let bus = Bus::new(&vm, memory.guest, state, host)?;
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (token, slot) in (0..).zip(bus.virtio()) {
            slot.mmio.connect(&vm, slot.address, &events, token, token | FROM_HOST)?;
        }
        Ok(Self { bus: Arc::new(bus), memory, vm, threads: Vec::new(), events })
    }

    fn start(&mut self, vcpus: Vec<Vcpu>) -> Result<()> {
        self.threads = vcpus.iter().map(VcpuThread::spawn).collect::<Result<_>>()?;
        self.resume(vcpus)
    }

    /// Makes [`Self::run_until_readable`] watch `control`.
    pub fn watch(&self, control: BorrowedFd) -> Result<()> {
        Ok(self.events.add(control, EpollEvent::new(EpollFlags::EPOLLIN, CONTROL))?)
    }

    pub fn run_until_readable(&self) -> Result<()> {
        let slots = self.bus.virtio();
        let mut events = [EpollEvent::empty(); 16];
        loop {
            let retrying = slots.iter().position(|slot| slot.mmio.wants_retry());
            let timeout = retrying.map_or(EpollTimeout::NONE, |_| RETRY_MILLISECONDS.into());
            let count = match self.events.wait(&mut events, timeout) {
                Err(Errno::EINTR) => continue,
                count => count?,
            };
            let tokens = events[..count].iter().map(EpollEvent::data);
            let ready = tokens
                .clone()
                .filter(|&token| token != CONTROL)
                .map(|token| (token as u32 as usize, if token & FROM_HOST == 0 { Cause::Guest } else { Cause::Host }));
            for (index, cause) in ready.chain(retrying.filter(|_| count == 0).map(|index| (index, Cause::Retry))) {
                let slot = slots[index];
                match slot.mmio.process(cause) {
                    Ok(true) => slot.interrupt.raise()?,
                    Ok(false) => {}
                    Err(error) => crate::report(format_args!("the {} device has stopped: {error:#}", slot.name)),
                }
            }
            if tokens.into_iter().any(|token| token == CONTROL) {
                return Ok(());
            }
        }
    }

    pub fn park(&mut self) -> Result<Vec<Vcpu>> {
        self.threads.iter_mut().try_for_each(VcpuThread::kick)?;
        self.threads.iter().map(VcpuThread::parked).collect()
    }

    pub fn resume(&self, vcpus: Vec<Vcpu>) -> Result<()> {
        self.threads.iter().zip(vcpus).try_for_each(|(thread, vcpu)| thread.run(vcpu, self.bus.clone()))
    }

    pub fn save(&self, parked: &[Vcpu]) -> Result<State> {
        let vcpus = parked.iter().map(Vcpu::save).collect::<Result<_>>().context("cannot read a vCPU's state")?;
        let mut interrupt_controllers = [0, 1, 2].map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        interrupt_controllers.iter_mut().try_for_each(|chip| self.vm.get_irqchip(chip))?;
        Ok(State {
            memory_bytes: self.memory.guest.iter().map(GuestMemoryRegion::len).sum(),
            clock: self.vm.get_clock()?,
            interrupt_controllers,
            vcpus,
            bus: self.bus.save(),
        })
    }

    /// For a forked child: closes and unmaps all that belongs to the parent's VM, and keeps what is frozen.
    pub fn disown(self, parked: Vec<Vcpu>) -> Result<(Memory, Layered, Images)> {
        drop(parked);
        // The threads and their timers do not exist here, and a thread may have held its channel's lock.
        std::mem::forget(self.threads);
        let (disk, images) = Arc::into_inner(self.bus).context("a parked vCPU still holds the bus")?.into_disks();
        Ok((self.memory, disk, images))
    }
}

fn open_kvm(fd: Fd) -> Result<Kvm> {
    let fd = fd.into_inner::<File>()?.into_raw_fd();
    // SAFETY: the descriptor is open, and `into_raw_fd` has given up its ownership.
    Ok(unsafe { Kvm::from_raw_fd(fd) })
}
