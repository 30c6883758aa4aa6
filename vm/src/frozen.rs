//! A frozen state, and the thaw that makes a pod of it.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::Pid;
use tiffin_proto::Fd;
use tiffin_proto::channel::Channel;
use tiffin_proto::guest::Identity;
use tiffin_proto::monitor::{Inventory, Parcel, Request, Size};
use tiffin_proto::node::Template;
use tokio::time::timeout;

use crate::disks::{SPARE, TopLayer};
use crate::monitor::{self, Control, Process};
use crate::running::State;
use crate::{Cgroup, Install, Vm, files};

/// Long, because a hundred clones may be waking on a few cores.
const THAW_DEADLINE: Duration = Duration::from_secs(100);

/// A process that holds a VM's memory, disks and state, for as long as this value lives.
pub struct Frozen {
    pub(crate) process: Process,
    pub(crate) control: Control,
    pub(crate) inventory: Inventory,
    pub(crate) pause: Duration,
}

/// What a pod gives its VM.
pub struct Home {
    pub identity: Identity,
    pub tap: Option<Fd>,
    pub console: File,
    pub cgroup: Option<Cgroup>,
}

impl Frozen {
    /// Maps a template in a newly executed monitor, so that unrelated pods are no relatives.
    pub async fn load(install: &Install, template: Template, cgroup: Option<&Cgroup>) -> Result<Self> {
        let Template { size, saved, disk, blank_disk } = template;
        let (process, mut control) = monitor::spawn(install).await?;
        control.send(Request::Load { saved, disk }).await?;
        if let Some(cgroup) = cgroup {
            process.move_to(cgroup).await?;
        }
        control.answer().await.context("cannot load the template")?;
        Ok(Self { process, control, inventory: blank_inventory(size, blank_disk), pause: Duration::ZERO })
    }

    /// Another frozen state of the same instant.
    pub async fn copy(&mut self) -> Result<Self> {
        let (near, channel) = Channel::pair()?;
        self.control.call(Request::Freeze { channel, seals: Default::default() }).await?;
        let (process, control) = monitor::greet(near).await?;
        Ok(Self { process, control, inventory: self.inventory.clone(), pause: self.pause })
    }

    /// On return the guest has its new identity, clock and entropy, and no container has run yet.
    pub async fn thaw(self, home: Home) -> Result<Vm> {
        let Home { identity, tap, console, cgroup } = home;
        // First, so that everything the VM allocates is charged to its own pod.
        if let Some(cgroup) = &cgroup {
            self.process.move_to(cgroup).await?;
        }
        let Self { process, control, inventory, .. } = self;
        let tops = inventory.disks.values().map(|&slot| Ok((slot, TopLayer::unnamed(inventory.size.memory)?)));
        let state = State { control, tops: tops.collect::<Result<_>>()?, inventory };
        let vm = Vm::launch(process, state, tap, &console, Request::Thaw).await?;
        let woken = timeout(THAW_DEADLINE, vm.agent().become_pod(identity)).await;
        woken.unwrap_or_else(|late| Err(late.into())).with_context(|| {
            format!("the guest did not wake up; its console ends with {}", files::console_tail(&console))
        })?;
        Ok(vm)
    }

    pub fn size(&self) -> Size {
        self.inventory.size
    }

    /// How long the source's workload stood still, as the host saw it.
    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn into_parcel(self) -> Parcel {
        let Self { process, control, inventory, pause } = self;
        Parcel { channel: control.into_fd(), pid: process.pid.as_raw(), pidfd: process.into_pidfd(), inventory, pause }
    }

    pub fn from_parcel(parcel: Parcel) -> Result<Self> {
        let Parcel { channel, pidfd, pid, inventory, pause } = parcel;
        let process = Process::new(Pid::from_raw(pid), pidfd.into_inner()?)?;
        Ok(Self { process, control: Control::new(Channel::new(channel.into_inner()?)?), inventory, pause })
    }
}

pub(crate) fn blank_inventory(size: Size, blank_disk: Fd) -> Inventory {
    let disks = [(SPARE.into(), 0)].into();
    Inventory {
        size,
        boot_memory: size.memory,
        layers: Vec::new(),
        volumes: Vec::new(),
        disks,
        last_disk: 0,
        blank_disk,
    }
}
