//! What the trials need of a monitor. All run the same kernel, agent and image.

mod firecracker;
mod peer;
mod qemu;
mod tiffin;

use std::time::Duration;

use anyhow::{Result, ensure};
use tiffin_bare::CONTAINER;
use tiffin_vm::Size;
use tiffin_vm::agent::{Agent, Finished, Process};

pub use self::firecracker::Firecracker;
pub use self::peer::Peer;
pub use self::qemu::Qemu;
pub use self::tiffin::Tiffin;
use crate::job::Kept;

const SIZE: Size = Size { vcpus: 1, memory: 1 << 30 };

/// Lets a monitor leave out what a trial does not need.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// Its snapshots are timed.
    Source,
    /// It has a network, and so has its one clone. Its snapshot is not timed.
    Worker,
}

/// The `prepare` steps are never timed.
pub trait Monitor {
    type Vm: Vm;
    type Frozen;
    type Saved;

    async fn prepare_starts(&self, _count: usize) -> Result<()> {
        Ok(())
    }

    /// Gives a new VM, and the first process of its container.
    async fn start(&self, args: &[&str], role: Role) -> Result<(Self::Vm, Process)>;

    async fn prepare_forks(&self, _source: &mut Self::Vm, _clones: usize) -> Result<()> {
        Ok(())
    }

    /// Lets the source run on, and gives the time from the request to pause until it had resumed.
    async fn freeze(&self, source: &mut Self::Vm) -> Result<(Self::Frozen, Duration)>;

    /// Returns once `true` has finished in the container of every clone.
    async fn thaw(&self, frozen: Self::Frozen, count: usize) -> Result<Vec<Self::Vm>>;

    /// Returns once the snapshot is durable, with the disk space that it took if that is known.
    async fn save(&self, source: &mut Self::Vm, earlier: Option<Self::Saved>) -> Result<(Self::Saved, Option<u64>)>;

    async fn prepare_restore(&self, _saved: &mut Self::Saved, _from: Kept) -> Result<()> {
        Ok(())
    }

    /// Returns once `true` has finished in the container. It kills `replaced`, and does not wait for its end.
    async fn restore(&self, saved: &mut Self::Saved, replaced: Option<&mut Self::Vm>) -> Result<Self::Vm>;
}

pub trait Vm {
    fn agent(&self) -> &Agent;

    fn pid(&self) -> u32;

    /// If a snapshot ends the connection to the agent, makes a new one and gives the first process anew.
    async fn reconnect(&mut self) -> Result<Option<Process>> {
        Ok(None)
    }

    async fn end(self);
}

pub async fn run_true(agent: &Agent) -> Result<()> {
    succeed(agent.run(CONTAINER, &["true"]).await?)
}

pub fn succeed(command: Finished) -> Result<()> {
    ensure!(command.exit.code == 0, "a command has failed in the guest: {command:?}");
    Ok(())
}
