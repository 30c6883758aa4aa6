//! The states of a monitor process, and the requests that move it between them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{ForkResult, dup2_stderr, fork};
use tiffin_proto::Fd;
use tiffin_proto::channel::{self, Reply};
use tiffin_proto::monitor::{Change, Request, Resources, Seal, Top};

use crate::bus::{Backends, Storage};
use crate::disk::{Image, Layered, Volume};
use crate::frozen::Frozen;
use crate::machine::Machine;

enum Phase {
    New,
    Running(Machine),
    Frozen(Box<Frozen>),
}

/// How a request ended, unless it ended the process.
enum Outcome {
    Answer(Phase, Result<()>),
    /// This is a new process, with a new owner.
    Forked(Box<Frozen>, Fd),
}

/// Returns when the owner closes the channel.
pub fn serve(mut owner: OwnedFd) -> Result<()> {
    let mut phase = Phase::New;
    channel::send(owner.as_fd(), &())?;
    loop {
        if let Phase::Running(machine) = &phase {
            machine.run_until_readable()?;
        }
        let request = match channel::receive(owner.as_fd()) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => std::process::exit(0),
            request => request?,
        };
        phase = match handle(phase, request, &owner) {
            Ok(Outcome::Answer(phase, result)) => {
                answer(&owner, &result)?;
                if let Phase::Running(machine) = &phase
                    && let Err(error) =
                        machine.bus.disks.mmio.with_device(|block| block.0.values_mut().try_for_each(Layered::compact))
                {
                    crate::report(format_args!("cannot merge a disk's layers: {error}"));
                }
                phase
            }
            Ok(Outcome::Forked(frozen, channel)) => {
                owner = channel.into_inner()?;
                channel::send(owner.as_fd(), &())?;
                Phase::Frozen(frozen)
            }
            Err(error) => {
                let fatal = Err(error);
                answer(&owner, &fatal)?;
                return fatal;
            }
        };
    }
}

fn answer(owner: &OwnedFd, result: &Result<()>) -> io::Result<()> {
    let reply: Reply<&()> = result.as_ref().map_err(|error| format!("{error:#}"));
    channel::send(owner.as_fd(), &reply)
}

fn handle(phase: Phase, request: Request, owner: &OwnedFd) -> Result<Outcome> {
    let running = |machine: Machine| {
        machine.watch(owner.as_fd())?;
        Ok(Outcome::Answer(Phase::Running(machine), Ok(())))
    };
    match (phase, request) {
        (Phase::New, Request::Boot { size, max_vcpus, kernel, initrd, resources }) => {
            let disk = resources.disks.get(&0).context("there is no disk")?.file.clone();
            let storage =
                Storage { disks: [(0, Layered::new(disk.into_inner()?, false)?)].into(), ..Storage::default() };
            let (kvm, host) = backends(resources, storage)?;
            running(Machine::boot(size, max_vcpus, kernel.into_inner()?, initrd.into_inner()?, kvm, host)?)
        }
        (Phase::New, Request::Load { template, kvm }) => {
            Ok(Outcome::Answer(Phase::Frozen(Box::new(Frozen::load(template, kvm)?)), Ok(())))
        }
        (Phase::Frozen(frozen), Request::Thaw(mut resources)) => {
            let Frozen { memory, state, mut storage } = *frozen;
            for (slot, disk) in &mut storage.disks {
                push(disk, resources.disks.remove(slot).context("a disk has no top layer")?)?;
            }
            let (kvm, host) = backends(resources, storage)?;
            running(Machine::thaw(memory, &state, kvm, host)?)
        }
        (Phase::Frozen(frozen), Request::Describe(file)) => {
            let result = frozen.describe(file);
            Ok(Outcome::Answer(Phase::Frozen(frozen), result))
        }
        (Phase::Frozen(frozen), Request::Freeze { channel, .. }) => Ok(match fork_here() {
            Ok(ForkResult::Child) => Outcome::Forked(frozen, channel),
            parent => Outcome::Answer(Phase::Frozen(frozen), parent.map(drop)),
        }),
        (Phase::Running(machine), Request::Freeze { channel, seals }) => freeze(machine, channel, seals),
        (Phase::Running(mut machine), Request::Change(change)) => {
            let result = apply(&mut machine, change);
            Ok(Outcome::Answer(Phase::Running(machine), result))
        }
        (phase, Request::Ping) => Ok(Outcome::Answer(phase, Ok(()))),
        (phase, _) => Ok(Outcome::Answer(phase, Err(anyhow!("the monitor's state does not allow this request")))),
    }
}

fn apply(machine: &mut Machine, change: Change) -> Result<()> {
    let bus = &machine.bus;
    match change {
        Change::AddImage { slot, file } => {
            let image = Image(file.into_inner()?);
            bus.images.mmio.with_device(|block| block.0.insert(slot.into(), image));
        }
        Change::SetVolume { slot, device } => {
            let volume = Volume::new(device.into_inner()?);
            bus.volumes.mmio.with_device(|block| block.0.insert(slot.into(), volume));
        }
        Change::AddDisk { slot, base, top } => {
            let mut disk = Layered::new(base.into_inner()?, false)?;
            push(&mut disk, top)?;
            bus.disks.mmio.with_device(|block| block.0.insert(slot, disk));
        }
        Change::MoveDisk { slot, seal } => with_disk(machine, slot, |disk| {
            disk.seal(seal.sealed.into_inner()?);
            push(disk, seal.next)
        })?,
        Change::RemoveDisk { slot } => drop(bus.disks.mmio.with_device(|block| block.0.remove(&slot))),
        Change::Plug(tap) => machine.plug(tap.into_inner()?)?,
        Change::Grow { size, kvm } => machine.grow(size, kvm)?,
    }
    Ok(())
}

fn with_disk(machine: &Machine, slot: u32, work: impl FnOnce(&mut Layered) -> Result<()>) -> Result<()> {
    machine.bus.disks.mmio.with_device(|block| work(block.0.get_mut(&slot).context("there is no such disk")?))
}

/// The source's pause. It copies page tables, and no guest memory.
fn freeze(mut machine: Machine, channel: Fd, seals: BTreeMap<u32, Seal>) -> Result<Outcome> {
    ensure!(machine.bus.disks.mmio.with_device(|block| block.0.keys().eq(seals.keys())), "a disk has no seal");
    let vcpus = machine.park()?;
    let settled = machine.settle();
    let mut tops = Vec::new();
    for (slot, Seal { sealed, next }) in seals {
        with_disk(&machine, slot, |disk| Ok(sealed.into_inner().map(|sealed| disk.seal(sealed))?))?;
        tops.push((slot, next));
    }
    match settled.and_then(|()| Ok((machine.save(&vcpus)?, fork_here()?))) {
        Ok((state, ForkResult::Child)) => {
            // Standard output is the null device; standard error was the source's console log.
            let disowned = dup2_stderr(io::stdout()).map_err(Into::into).and_then(|()| machine.disown(vcpus));
            // An error must not be answered from here, since the channel is still the parent's.
            let (memory, storage) = disowned.unwrap_or_else(|error| crate::exit_with(error));
            Ok(Outcome::Forked(Box::new(Frozen { memory, state, storage }), channel))
        }
        parent => {
            tops.into_iter().try_for_each(|(slot, top)| with_disk(&machine, slot, |disk| push(disk, top)))?;
            machine.resume(vcpus)?;
            Ok(Outcome::Answer(Phase::Running(machine), parent.map(drop)))
        }
    }
}

fn fork_here() -> Result<ForkResult> {
    // SAFETY: any other thread is a parked vCPU thread, which holds no lock but its own channel's or the
    // allocator's. The child never touches those channels, and the C library's `fork` resets the allocator.
    unsafe { fork() }.context("cannot fork the monitor")
}

fn backends(resources: Resources, storage: Storage) -> Result<(Fd, Backends)> {
    let Resources { kvm, tap, console, agent, files, disks: _ } = resources;
    dup2_stderr(&console)?;
    Ok((kvm, Backends { storage, tap, console, agent, files }))
}

fn push(disk: &mut Layered, top: Top) -> Result<()> {
    disk.push(top.file.into_inner()?, top.limit)
}
