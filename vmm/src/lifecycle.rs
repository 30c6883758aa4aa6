//! The states of a monitor process, and the requests that move it between them.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{ForkResult, dup2_stderr, fork};
use tiffin_proto::Fd;
use tiffin_proto::channel::{self, Reply};
use tiffin_proto::monitor::{Request, Resources, Saved, Seal};

use crate::bus::Backends;
use crate::disk::{Images, Layered};
use crate::machine::{Machine, State};
use crate::memory::Memory;

const MAX_STATE_BYTES: u64 = 4 << 20;

enum Phase {
    New,
    Running(Machine),
    Frozen(Box<Frozen>),
}

struct Frozen {
    memory: Memory,
    state: State,
    disk: Layered,
    images: Images,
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
                    && let Err(error) = machine.bus.disk.mmio.with_device(|block| block.0.compact())
                {
                    crate::report(format_args!("cannot merge the disk's layers: {error}"));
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
        (Phase::New, Request::Boot { size, kernel, initrd, resources }) => {
            let disk = Layered::new(resources.disk.clone().into_inner()?)?;
            let (kvm, host) = backends(resources, disk, Images::default())?;
            running(Machine::boot(size, kernel.into_inner()?, initrd.into_inner()?, kvm, host)?)
        }
        (Phase::New, Request::Load { saved, disk }) => {
            Ok(Outcome::Answer(Phase::Frozen(Box::new(Frozen::load(saved, disk)?)), Ok(())))
        }
        (Phase::Frozen(frozen), Request::Thaw(resources)) => {
            let Frozen { memory, state, mut disk, images } = *frozen;
            disk.push(resources.disk.clone().into_inner()?)?;
            let (kvm, host) = backends(resources, disk, images)?;
            running(Machine::thaw(memory, &state, kvm, host)?)
        }
        (Phase::Frozen(frozen), Request::Save(saved)) => {
            let result = frozen.save(saved);
            Ok(Outcome::Answer(Phase::Frozen(frozen), result))
        }
        (Phase::Frozen(frozen), Request::Freeze { channel, seal: None }) => Ok(match fork_here() {
            Ok(ForkResult::Child) => Outcome::Forked(frozen, channel),
            parent => Outcome::Answer(Phase::Frozen(frozen), parent.map(drop)),
        }),
        (Phase::Running(machine), Request::Freeze { channel, seal: Some(seal) }) => freeze(machine, channel, seal),
        (Phase::Running(machine), Request::Attach { slot, file }) => {
            let result = machine.bus.images.mmio.with_device(|block| block.0.attach(slot, file.into_inner()?));
            Ok(Outcome::Answer(Phase::Running(machine), result))
        }
        (phase, _) => Ok(Outcome::Answer(phase, Err(anyhow!("the monitor's state does not allow this request")))),
    }
}

/// The source's pause. It copies page tables, and no guest memory.
fn freeze(mut machine: Machine, channel: Fd, seal: Seal) -> Result<Outcome> {
    let (sealed, next) = (seal.sealed.into_inner()?, seal.next.into_inner()?);
    let vcpus = machine.park()?;
    machine.bus.disk.mmio.with_device(|block| block.0.seal(sealed));
    match machine.save(&vcpus).and_then(|state| Ok((state, fork_here()?))) {
        Ok((state, ForkResult::Child)) => {
            // Standard output is the null device; standard error was the source's console log.
            let disowned = dup2_stderr(io::stdout()).map_err(Into::into).and_then(|()| machine.disown(vcpus));
            // An error must not be answered from here, since the channel is still the parent's.
            let (memory, disk, images) = disowned.unwrap_or_else(|error| crate::exit_with(error));
            Ok(Outcome::Forked(Box::new(Frozen { memory, state, disk, images }), channel))
        }
        parent => {
            machine.bus.disk.mmio.with_device(|block| block.0.push(next))?;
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

fn backends(resources: Resources, disk: Layered, images: Images) -> Result<(Fd, Backends)> {
    let Resources { kvm, tap, console, agent, disk: _ } = resources;
    dup2_stderr(&console)?;
    Ok((kvm, Backends { disk, images, tap, console, agent }))
}

impl Frozen {
    fn load(saved: Saved, disk: Fd) -> Result<Self> {
        let file: File = saved.state.into_inner()?;
        let length = file.metadata()?.len();
        ensure!(length <= MAX_STATE_BYTES, "the saved state has {length} bytes, over the limit of {MAX_STATE_BYTES}");
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let state: State = rmp_serde::from_slice(&bytes).context("the saved state is damaged")?;
        let memory = Memory::load(state.memory_bytes, &saved.memory.into_inner()?)?;
        Ok(Self { memory, state, disk: Layered::new(disk.into_inner()?)?, images: Images::default() })
    }

    fn save(&self, saved: Saved) -> Result<()> {
        if !self.disk.is_one_file() || !self.images.is_empty() {
            bail!("only a VM with no images and one disk layer can be saved");
        }
        // SAFETY: a frozen process has no vCPU and no device.
        unsafe { self.memory.save(&saved.memory.into_inner()?) }?;
        Ok(saved.state.into_inner::<File>()?.write_all(&rmp_serde::to_vec_named(&self.state)?)?)
    }
}
