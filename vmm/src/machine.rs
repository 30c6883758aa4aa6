//! A running VM: KVM, the vCPU threads, and the loop that serves the devices.
//!
//! Devices work only in that loop, and all but the file device finish each request that they take.
//! So with the vCPUs parked and that one idle, nothing is in flight.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_clock_data, kvm_irqchip, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use serde::{Deserialize, Serialize};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{MAX_VCPUS, Size, high_memory};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion};

use crate::bus::{Backends, Bus, BusState, Storage};
use crate::cpu::{Vcpu, VcpuState, VcpuThread};
use crate::memory::Memory;
use crate::virtio::{Cause, Net, watch_host};
use crate::{boot, layout};

/// Event tokens: a device's index, with this bit if its host side is the cause.
const FROM_HOST: u64 = 1 << 32;
const CONTROL: u64 = u64::MAX;
const PAGER: u64 = u64::MAX - 1;
const RETRY_MILLISECONDS: u8 = 10;
const FILE_SERVER_DEADLINE: Duration = Duration::from_secs(10);

pub struct Machine {
    pub bus: Arc<Bus>,
    memory: Memory,
    /// How many ranges of RAM KVM has been given.
    memory_slots: u32,
    max_vcpus: u8,
    vm: Arc<VmFd>,
    threads: Vec<VcpuThread>,
    events: Epoll,
}

/// All of a VM but its memory and disks. Snapshots store this, so a field can only be added, with a default.
#[derive(Serialize, Deserialize)]
pub struct State {
    max_vcpus: u8,
    clock: kvm_clock_data,
    interrupt_controllers: [kvm_irqchip; 3],
    vcpus: Vec<VcpuState>,
    bus: BusState,
}

impl State {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
        // Unknown fields are skipped by recursion, which must not use up the stack.
        decoder.set_max_depth(32);
        let state = Self::deserialize(&mut decoder).context("the state of its devices is damaged")?;
        check_vcpus(state.vcpus.len(), state.max_vcpus).map(|()| state)
    }

    pub fn vcpus(&self) -> u8 {
        self.vcpus.len() as u8
    }

    pub fn check_needs(&self, kvm: Fd) -> Result<()> {
        self.vcpus[0].check_needs(&open_kvm(kvm)?, self.max_vcpus)
    }
}

impl Machine {
    pub fn boot(size: Size, max_vcpus: u8, kernel: File, initrd: File, kvm: Fd, host: Backends) -> Result<Self> {
        check_vcpus(size.vcpus.into(), max_vcpus)?;
        let kvm = open_kvm(kvm)?;
        let mut machine = Self::assemble(&kvm, Memory::new(size.memory)?, max_vcpus, &BusState::default(), host)?;
        let vcpus =
            (0..size.vcpus).map(|id| Vcpu::new(&kvm, &machine.vm, id, max_vcpus)).collect::<Result<Vec<_>>>()?;
        let arguments = format!("maxcpus={} {}", size.vcpus, machine.bus.kernel_arguments());
        boot::prepare(machine.memory.guest, &vcpus[0].fd, max_vcpus, kernel, initrd, &arguments)?;
        machine.start(vcpus)?;
        Ok(machine)
    }

    /// Builds a new KVM VM over memory that this process already has.
    pub fn thaw(memory: Memory, state: &State, kvm: Fd, host: Backends) -> Result<Self> {
        let mut machine = Self::assemble(&open_kvm(kvm)?, memory, state.max_vcpus, &state.bus, host)?;
        let vm = &machine.vm;
        let vcpus = (0..).zip(&state.vcpus).map(|(id, vcpu)| Vcpu::restore(vm, id, vcpu));
        let vcpus = vcpus.collect::<Result<_>>().context("cannot restore a vCPU")?;
        state.interrupt_controllers.iter().try_for_each(|chip| vm.set_irqchip(chip))?;
        // Without flags the clock goes on from where it stopped: frozen time does not count.
        vm.set_clock(&kvm_clock_data { clock: state.clock.clock, ..Default::default() })?;
        machine.start(vcpus)?;
        Ok(machine)
    }

    fn assemble(kvm: &Kvm, memory: Memory, max_vcpus: u8, state: &BusState, host: Backends) -> Result<Self> {
        let vm = Arc::new(kvm.create_vm().context("KVM cannot create a VM")?);
        for (slot, region) in (0..).zip(memory.guest.iter()) {
            give_memory(&vm, slot, &memory, region.start_addr(), region.len())?;
        }
        vm.set_tss_address(layout::TSS)?;
        vm.create_irq_chip()?;

        let bus = Bus::new(&vm, memory.guest, state, host)?;
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (token, slot) in (0..).zip(bus.virtio()) {
            slot.mmio.connect(&vm, slot.address, &events, token, token | FROM_HOST)?;
        }
        memory.pager.iter().try_for_each(|pager| events.add(pager, EpollEvent::new(EpollFlags::EPOLLIN, PAGER)))?;
        let memory_slots = memory.guest.num_regions() as u32;
        Ok(Self { bus: Arc::new(bus), memory, memory_slots, max_vcpus, vm, threads: Vec::new(), events })
    }

    /// A new vCPU waits until the guest starts it.
    pub fn grow(&mut self, size: Size, kvm: Fd) -> Result<()> {
        ensure!(size.vcpus <= self.max_vcpus, "this VM has room for {} vCPUs, not {}", self.max_vcpus, size.vcpus);
        if size.memory > self.memory.bytes {
            let Memory { boot_bytes, bytes: before, .. } = self.memory;
            self.memory.grow(size.memory)?;
            let added = GuestAddress(high_memory(boot_bytes, before).end);
            give_memory(&self.vm, self.memory_slots, &self.memory, added, size.memory - before)?;
            self.memory_slots += 1;
            self.bus.virtio().iter().for_each(|slot| slot.mmio.set_memory(self.memory.guest));
        }
        let kvm = open_kvm(kvm)?;
        for id in self.threads.len() as u8..size.vcpus {
            let vcpu = Vcpu::new(&kvm, &self.vm, id, self.max_vcpus)?;
            let thread = VcpuThread::spawn(&vcpu)?;
            thread.run(vcpu, self.bus.clone())?;
            self.threads.push(thread);
        }
        Ok(())
    }

    pub fn plug(&self, tap: File) -> Result<()> {
        let net = &self.bus.net;
        let token = self.bus.virtio().iter().take_while(|slot| slot.address != net.address).count() as u64;
        watch_host(tap.as_fd(), &self.events, token | FROM_HOST)?;
        net.mmio.with_device(|net| *net = Net::new(Some(tap)));
        Ok(())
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
        while !self.turn(EpollTimeout::NONE)? {}
        Ok(())
    }

    /// With the vCPUs parked, waits for the answers that the guest is still owed.
    pub fn settle(&self) -> Result<()> {
        let began = Instant::now();
        while !self.bus.files.mmio.with_device(|files| files.is_idle()) {
            ensure!(began.elapsed() < FILE_SERVER_DEADLINE, "a volume has not answered for {FILE_SERVER_DEADLINE:?}");
            self.turn(RETRY_MILLISECONDS.into())?;
        }
        Ok(())
    }

    /// Serves the devices that have work, and says whether the control channel is readable.
    fn turn(&self, patience: EpollTimeout) -> Result<bool> {
        let slots = self.bus.virtio();
        let mut events = [EpollEvent::empty(); 16];
        let retrying = slots.iter().position(|slot| slot.mmio.wants_retry());
        let count = match self.events.wait(&mut events, retrying.map_or(patience, |_| RETRY_MILLISECONDS.into())) {
            Err(Errno::EINTR) => return Ok(false),
            count => count?,
        };
        let mut tokens = events[..count].iter().map(EpollEvent::data);
        // KVM would have the guest wait for a missing page for ever.
        ensure!(tokens.clone().all(|token| token != PAGER), "the pager of its snapshot has ended");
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
        Ok(tokens.any(|token| token == CONTROL))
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
            max_vcpus: self.max_vcpus,
            clock: self.vm.get_clock()?,
            interrupt_controllers,
            vcpus,
            bus: self.bus.save(),
        })
    }

    /// For a forked child: closes and unmaps all that belongs to the parent's VM, and keeps what is frozen.
    pub fn disown(self, parked: Vec<Vcpu>) -> Result<(Memory, Storage)> {
        drop(parked);
        // The threads and their timers do not exist here, and a thread may have held its channel's lock.
        std::mem::forget(self.threads);
        Ok((self.memory, Arc::into_inner(self.bus).context("a parked vCPU still holds the bus")?.into_storage()))
    }
}

fn check_vcpus(count: usize, room: u8) -> Result<()> {
    let fits = (1..=room.into()).contains(&count) && room <= MAX_VCPUS;
    ensure!(fits, "a VM has 1 to {MAX_VCPUS} vCPUs, not {count} with room for {room}");
    Ok(())
}

fn give_memory(vm: &VmFd, slot: u32, memory: &Memory, start: GuestAddress, bytes: u64) -> Result<()> {
    let userspace_addr = memory.guest.get_slice(start, bytes as usize)?.ptr_guard().as_ptr() as u64;
    let region =
        kvm_userspace_memory_region { slot, flags: 0, guest_phys_addr: start.0, memory_size: bytes, userspace_addr };
    // SAFETY: the range is guest RAM, which stays mapped until the process exits. KVM refuses an overlap.
    unsafe { vm.set_user_memory_region(region) }.context("KVM refuses the guest's RAM")
}

fn open_kvm(fd: Fd) -> Result<Kvm> {
    let fd = fd.into_inner::<File>()?.into_raw_fd();
    // SAFETY: the descriptor is open, and `into_raw_fd` has given up its ownership.
    Ok(unsafe { Kvm::from_raw_fd(fd) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a blank guest with one vCPU, from a snapshot of format 1.
    const STORED: &[u8] = include_bytes!("../fixtures/state-1.msgpack");

    #[test]
    fn a_stored_state_still_decodes_and_a_damaged_one_never_panics() {
        assert_eq!(State::decode(STORED).unwrap().vcpus(), 1);
        let mut rng = fastrand::Rng::with_seed(1);
        let refused = (0..3000).filter(|_| {
            let mut bytes = STORED.to_vec();
            (0..8).for_each(|_| bytes[rng.usize(..STORED.len())] = rng.u8(..));
            State::decode(&bytes).is_err()
        });
        assert!(refused.count() > 100);
    }
}
