//! A frozen state, and the thaw that makes a pod of it.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use tiffin_proto::Fd;
use tiffin_proto::channel::Channel;
use tiffin_proto::guest::Identity;
use tiffin_proto::monitor::{Inventory, Parcel, Request, Size, Template};
use tiffin_proto::shim::Machine;
use tokio::time::timeout;

use crate::disks::{SPARE, TopLayer};
use crate::monitor::{self, Control, Process};
use crate::running::{State, open_kvm};
use crate::{Cgroup, Install, Vm, files, random};

/// Long, because a hundred clones may be waking on a few cores.
const THAW_DEADLINE: Duration = Duration::from_secs(100);

/// A process that holds a VM's memory, disks and state, for as long as this value lives.
pub struct Frozen {
    pub(crate) process: Process,
    pub(crate) control: Control,
    pub(crate) inventory: Inventory,
    pub(crate) pause: Duration,
    pub(crate) quiet: bool,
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
        let inventory = Inventory { family: u128::from_ne_bytes(random()?), ..template.inventory.clone() };
        // A blank guest was booted on this node.
        let kvm = inventory.snapshot.is_some().then(open_kvm).transpose()?;
        let (process, mut control) = monitor::spawn(install).await?;
        control.send(Request::Load { template, kvm }).await?;
        if let Some(cgroup) = cgroup {
            process.move_to(cgroup).await?;
        }
        control.answer().await.context("cannot load the saved VM")?;
        Ok(Self { process, control, inventory, pause: Duration::ZERO, quiet: true })
    }

    /// Takes over a machine that another process has sent.
    pub async fn receive(machine: Machine, cgroup: Option<&Cgroup>) -> Result<Self> {
        match machine {
            Machine::Stored(template) => Self::load(&Install::beside_current_exe()?, template, cgroup).await,
            Machine::Frozen(Parcel { channel, pidfd, pid, inventory, pause, quiet }) => {
                let process = Process::new(Pid::from_raw(pid), pidfd.into_inner()?)?;
                let control = Control::new(Channel::new(channel.into_inner()?)?);
                Ok(Self { process, control, inventory, pause, quiet })
            }
        }
    }

    /// Another frozen state of the same instant.
    pub async fn copy(&mut self) -> Result<Self> {
        let (near, channel) = Channel::pair()?;
        self.control.call(Request::Freeze { channel, seals: Default::default() }).await?;
        let (process, control) = monitor::greet(near).await?;
        Ok(Self { process, control, inventory: self.inventory.clone(), pause: self.pause, quiet: self.quiet })
    }

    /// On return the guest has its new identity, clock and entropy, and no container has run yet.
    pub async fn thaw(self, home: Home) -> Result<Vm> {
        ensure!(self.quiet, "the guest had not stopped its containers when it was frozen");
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

    /// Whether the guest had stopped its containers. If not, they would run before the thaw's barrier.
    pub fn is_quiet(&self) -> bool {
        self.quiet
    }

    /// The id of the snapshot that it descends from.
    pub fn loaded_from(&self) -> Option<&str> {
        self.inventory.snapshot.as_deref()
    }

    /// Relatives share the pages that neither has changed.
    pub fn is_related_to(&self, other: &Self) -> bool {
        self.inventory.family == other.inventory.family
    }

    pub fn pid(&self) -> Pid {
        self.process.pid
    }

    pub fn into_machine(self) -> Machine {
        let Self { process, control, inventory, pause, quiet } = self;
        let (channel, pid) = (control.into_fd(), process.pid.as_raw());
        Machine::Frozen(Parcel { channel, pid, pidfd: process.into_pidfd(), inventory, pause, quiet })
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
        family: 0,
        snapshot: None,
    }
}
