//! A running VM, and its freeze.

mod changes;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::Pid;
use tiffin_proto::Fd;
use tiffin_proto::channel::Channel;
use tiffin_proto::monitor::{Inventory, Request, Resources};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::disks::TopLayer;
use crate::monitor::{self, Control, Process};
use crate::{Cgroup, Frozen};

const AGENT_DEADLINE: Duration = Duration::from_secs(20);

/// Dropping it ends the VM.
pub struct Vm {
    process: Process,
    agent: Agent,
    files: Fd,
    state: Arc<Mutex<State>>,
}

/// What a freeze does about the guest's containers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insistence {
    /// It fails if they do not stop.
    Polite,
    /// If they do not stop, it takes the state as it is.
    Forensic,
    /// As `Polite`, but if it works they never run again, so they do nothing that the state does not know of.
    Final,
}

struct Forked<T> {
    channel: Channel,
    pause: Duration,
    quiet: bool,
    captured: T,
}

pub(crate) struct State {
    pub control: Control,
    pub inventory: Inventory,
    /// Of each writable disk, by slot.
    pub tops: BTreeMap<u32, TopLayer>,
}

impl Vm {
    /// Hands a monitor its resources, in the request that `start` makes of them.
    pub(crate) async fn launch(
        process: Process,
        mut state: State,
        tap: Option<Fd>,
        console: &File,
        start: impl FnOnce(Resources) -> Request,
    ) -> Result<Self> {
        let ((client, agent), (server, files)) = (stream_pair()?, stream_pair()?);
        client.set_nonblocking(true)?;
        let disks = state.tops.iter().map(|(&slot, layer)| (slot, layer.top.clone())).collect();
        let console = Fd::new(console.try_clone()?);
        state.control.call(start(Resources { kvm: open_kvm()?, tap, console, disks, agent, files })).await?;
        let agent = Agent::new(client.try_into()?);
        Ok(Self { process, agent, files: Fd::new(server), state: Arc::new(Mutex::new(state)) })
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// For a file server: the socket on which the guest's FUSE requests arrive.
    pub fn file_requests(&self) -> Fd {
        self.files.clone()
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    /// Takes a frozen state, and lets the VM run on, also if this fails or is dropped.
    pub async fn freeze(&self) -> Result<Frozen> {
        Ok(self.freeze_with(Insistence::Polite, async { Ok(()) }).await?.0)
    }

    /// Also runs `capture` while the containers stand still, for state that is kept outside the VM.
    pub async fn freeze_with<T: Send + 'static>(
        &self,
        insistence: Insistence,
        capture: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<(Frozen, T)> {
        let (agent, mut state) = (self.agent.clone(), self.state.clone().lock_owned().await);
        let inventory = state.inventory.clone();
        let Forked { channel, pause, quiet, captured } =
            tokio::spawn(async move { state.pause_and_fork(&agent, insistence, capture).await }).await??;
        let (process, control) = monitor::greet(channel).await?;
        process.move_to(&Cgroup::for_frozen_states()?).await?;
        Ok((Frozen { process, control, inventory, pause, quiet }, captured))
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    /// The guest stops at once, and the future ends when the process has.
    pub fn kill(&self) -> impl Future<Output = ()> {
        self.process.kill()
    }
}

impl State {
    async fn pause_and_fork<T>(
        &mut self,
        agent: &Agent,
        insistence: Insistence,
        capture: impl Future<Output = Result<T>>,
    ) -> Result<Forked<T>> {
        let (near, channel) = Channel::pair()?;
        let (mut spent, mut seals) = (BTreeMap::new(), BTreeMap::new());
        for (&slot, layer) in &self.tops {
            let next = layer.successor()?;
            seals.insert(slot, layer.seal_for(&next)?);
            spent.insert(slot, next);
        }

        let began = Instant::now();
        let forked = async {
            let quiet = match in_time(agent.stop_workload()).await {
                Err(_) if insistence == Insistence::Forensic => false,
                stopped => stopped.context("the guest cannot stop its containers").map(|()| true)?,
            };
            let captured = in_time(capture).await.context("cannot save the state of its volumes")?;
            self.control.send(Request::Freeze { channel, seals }).await?;
            // The monitor moves on to the next layers even if it cannot fork. The old ones are dropped after the pause.
            std::mem::swap(&mut self.tops, &mut spent);
            self.control.answer().await.map(|()| (quiet, captured))
        }
        .await;
        let resumed = match (insistence, &forked) {
            (Insistence::Final, Ok(_)) => Ok(()),
            _ => in_time(agent.resume_workload()).await.context("the guest cannot resume its containers"),
        };
        let (quiet, captured) = forked?;
        if quiet {
            resumed?;
        }
        Ok(Forked { channel: near, pause: began.elapsed(), quiet, captured })
    }
}

/// The second end is for the monitor.
fn stream_pair() -> Result<(UnixStream, Fd)> {
    let (near, far) = UnixStream::pair()?;
    far.set_nonblocking(true)?;
    Ok((near, Fd::new(far)))
}

pub(crate) fn open_kvm() -> Result<Fd> {
    File::options().read(true).write(true).open("/dev/kvm").map(Fd::new).context("cannot open /dev/kvm")
}

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(AGENT_DEADLINE, call).await?
}
