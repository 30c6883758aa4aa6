//! A running VM, and its freeze.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use tiffin_proto::channel::Channel;
use tiffin_proto::monitor::{IMAGE_SLOT_BYTES, IMAGE_SLOTS, Request, Resources, Seal, Size};
use tiffin_proto::{Fd, guest, node};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::monitor::{self, Control, Process};
use crate::{Cgroup, Frozen, files};

const AGENT_DEADLINE: Duration = Duration::from_secs(20);

/// Dropping it ends the VM.
pub struct Vm {
    process: Process,
    agent: Agent,
    size: Size,
    state: Arc<Mutex<State>>,
}

struct State {
    control: Control,
    /// The writable disk's top layer.
    top: Fd,
    /// The id of the image layer in each slot.
    layers: Vec<String>,
}

impl Vm {
    /// Hands a monitor its resources, in the request that `start` makes of them.
    #[expect(clippy::too_many_arguments, reason = "private, and every one has a type of its own")]
    pub(crate) async fn launch(
        process: Process,
        mut control: Control,
        size: Size,
        layers: Vec<String>,
        disk: File,
        tap: Option<Fd>,
        console: &File,
        start: impl FnOnce(Resources) -> Request,
    ) -> Result<Self> {
        let kvm = File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        far.set_nonblocking(true)?;
        let (top, console) = (Fd::new(disk), Fd::new(console.try_clone()?));
        control
            .call(start(Resources { kvm: Fd::new(kvm), tap, console, disk: top.clone(), agent: Fd::new(far) }))
            .await?;
        let agent = Agent::new(near.try_into()?);
        Ok(Self { process, agent, size, state: Arc::new(Mutex::new(State { control, top, layers })) })
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// Attaches those that the guest does not have yet, and says where each lies on the image device.
    pub async fn attach(&self, layers: Vec<node::Layer>) -> Result<Vec<guest::Layer>> {
        let mut state = self.state.lock().await;
        let mut placed = Vec::new();
        for node::Layer { id, file } in layers {
            let length = rustix::fs::fstat(&file)?.st_size as u64;
            let slot = state.layers.iter().position(|known| *known == id).unwrap_or(state.layers.len());
            ensure!(slot < IMAGE_SLOTS.into(), "a pod can have at most {IMAGE_SLOTS} different image layers");
            ensure!(length <= IMAGE_SLOT_BYTES, "an image layer is larger than {} GiB", IMAGE_SLOT_BYTES >> 30);
            if slot == state.layers.len() {
                state.control.send(Request::Attach { slot: slot as u8, file }).await?;
                state.layers.push(id);
                state.control.answer().await?;
            }
            placed.push(guest::Layer { slot: slot as u8, offset: slot as u64 * IMAGE_SLOT_BYTES, length });
        }
        Ok(placed)
    }

    /// Takes a frozen state, and lets the VM run on, also if this fails or is dropped.
    pub async fn freeze(&self) -> Result<Frozen> {
        let (agent, mut state) = (self.agent.clone(), self.state.clone().lock_owned().await);
        let (near, layers, pause) = tokio::spawn(async move {
            let (near, pause) = state.pause_and_fork(&agent).await?;
            anyhow::Ok((near, state.layers.clone(), pause))
        })
        .await??;
        let (process, control) = monitor::greet(near).await?;
        process.move_to(&Cgroup::for_frozen_states()?).await?;
        Ok(Frozen { process, control, size: self.size, layers, pause })
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub async fn kill(&self) {
        self.process.kill().await;
    }
}

impl State {
    async fn pause_and_fork(&mut self, agent: &Agent) -> Result<(Channel, Duration)> {
        let (near, channel) = Channel::pair()?;
        let next = Fd::new(files::disk_layer()?);
        let seal = Seal { sealed: files::read_only(&self.top)?, next: next.clone() };

        let began = Instant::now();
        let forked = async {
            in_time(agent.stop_workload()).await.context("the guest cannot stop its containers")?;
            self.control.send(Request::Freeze { channel, seal: Some(seal) }).await?;
            // The monitor moves on to the next layer even if it cannot fork.
            self.top = next;
            self.control.answer().await
        }
        .await;
        let resumed = in_time(agent.resume_workload()).await.context("the guest cannot resume its containers");
        forked.and(resumed).map(|()| (near, began.elapsed()))
    }
}

async fn in_time(call: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(AGENT_DEADLINE, call).await?
}
