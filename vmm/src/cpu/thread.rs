//! The thread that runs one vCPU.
//!
//! A parked thread has handed back everything that it was given, so a forked child, in which the
//! thread does not exist, owns all of it and can close it. The thread itself stays, because KVM
//! waits for an RCU grace period when a vCPU moves to another one.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuExit;
use nix::errno::Errno;
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::Vcpu;
use crate::bus::Bus;

vmm_sys_util::ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);

/// Blocked except inside `KVM_RUN`, so it can arrive at any time and needs no handler.
const KICK: Signal = Signal::SIGUSR1;
const STACK_BYTES: usize = 256 << 10;

pub struct VcpuThread {
    work: SyncSender<(Vcpu, Arc<Bus>)>,
    parked: Receiver<Vcpu>,
    /// The jail forbids sending signals. A timer can signal a thread, but only one of its own process.
    kick: Timer,
}

impl VcpuThread {
    /// Starts parked.
    pub fn spawn(vcpu: &Vcpu) -> Result<Self> {
        SigSet::from(KICK).thread_block()?;
        // The length of the kernel's signal set, and an empty one.
        let nothing_blocked: [u32; 3] = [8, 0, 0];
        // SAFETY: the kernel reads the length and then that many bytes, all within the array.
        Errno::result(unsafe { ioctl_with_ref(&vcpu.fd, KVM_SET_SIGNAL_MASK(), &nothing_blocked) })?;

        let (work, next_work) = sync_channel::<(Vcpu, Arc<Bus>)>(1);
        let (park, parked) = sync_channel(1);
        let (announce, announced) = sync_channel(1);
        let body = move || {
            let _ = announce.send(nix::unistd::gettid().as_raw());
            for (mut vcpu, bus) in next_work {
                if let Err(error) = run_until_kicked(&mut vcpu, &bus) {
                    crate::exit_with(format_args!("{error:#}"));
                }
                drop(bus);
                let _ = park.send(vcpu);
            }
        };
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(body).context("cannot start a vCPU thread")?;
        let notify = SigevNotify::SigevThreadId { signal: KICK, thread_id: announced.recv()?, si_value: 0 };
        Ok(Self { work, parked, kick: Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))? })
    }

    pub fn run(&self, vcpu: Vcpu, bus: Arc<Bus>) -> Result<()> {
        self.work.send((vcpu, bus)).ok().context("a vCPU thread has gone")
    }

    /// Asks a running thread to park. Follow it with [`Self::parked`].
    pub fn kick(&mut self) -> Result<()> {
        Ok(self.kick.set(Expiration::OneShot(Duration::from_nanos(1).into()), TimerSetTimeFlags::empty())?)
    }

    pub fn parked(&self) -> Result<Vcpu> {
        self.parked.recv().context("a vCPU thread has gone")
    }
}

/// Returns only from an interrupted `KVM_RUN`, by when KVM has completed the last emulated access.
fn run_until_kicked(vcpu: &mut Vcpu, bus: &Bus) -> Result<()> {
    loop {
        match vcpu.fd.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::Shutdown) => bail!("the guest has stopped itself"),
            Ok(exit) => bail!("KVM cannot run the guest: {exit:?}"),
            Err(error) if error.errno() == libc::EINTR && take_kick() => return Ok(()),
            Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
            Err(error) => bail!("KVM cannot run the guest: {error}"),
        }
    }
}

/// False when something else interrupted the run, such as a debugger.
fn take_kick() -> bool {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both pointers are valid for the call, and the signal's details may be left out.
    unsafe { libc::sigtimedwait(SigSet::from(KICK).as_ref(), std::ptr::null_mut(), &at_once) == KICK as i32 }
}
