//! A pod, from the thaw of its VM to its end.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use futures::future::{OptionFuture, join_all};
use oci_spec::runtime::Spec;
use tiffin_egress::Link;
use tiffin_proto::channel::Listener;
use tiffin_proto::node::{Admission, Settings, Terms};
use tiffin_vm::{Size, Vm, console_tail};
use tokio::sync::{RwLock, watch};
use tokio::time::timeout;

use crate::deadline::BRIEF_DEADLINE;
use crate::events::Events;
use crate::machine::{Machine, Site};
use crate::memory_limit::MemoryLimit;
use crate::node::SettingsWatch;
use crate::process::{KILLED, LOST, lock};
use crate::roster::Roster;
use crate::sandbox::{self, Sandbox};
use crate::settings::Boundary;
use crate::shares::Shares;
use crate::start::Start;
use crate::suspension::Suspension;
use crate::task::Task;
use crate::{cgroup, clock, fork, loopback, node, resize};

/// Reading all of a snapshot would take processors and the disk from the pod that is starting.
const VERIFY_AFTER: Duration = Duration::from_secs(5);

pub struct Pod {
    pub sandbox: Arc<Sandbox>,
    pub site: Site,
    machine: watch::Sender<Machine>,
    pub events: Events,
    pub forkable: bool,
    pub memory_limit: Option<MemoryLimit>,
    /// The CPU and memory limits that each container last started with.
    pub started_limits: Mutex<HashMap<String, (u64, u64)>>,
    /// Shared by whatever changes the guest's containers, and held alone by a freeze or a reset.
    pub gate: RwLock<()>,
    /// Held by one reset at a time.
    pub reset_turn: tokio::sync::Mutex<()>,
    /// Held alone while a reset moves the containers to the new VM, so that an exec finds them in one or the other.
    pub handover: RwLock<()>,
    /// What its VM was last asked to grow to.
    pub size: Mutex<Size>,
    /// Until a claim has taken it, and the claim's annotations have taken effect.
    pub is_pooled: watch::Sender<bool>,
    settings: Mutex<Settings>,
    pub suspension: Suspension,
    stopping: AtomicBool,
    oom_score: AtomicI32,
    roster: Mutex<Roster>,
    tasks: Mutex<HashMap<String, Arc<Task>>>,
}

impl Pod {
    /// When this returns, the guest has the pod's identity and rules, and other pods can fork it.
    pub async fn start(sandbox: Arc<Sandbox>, spec: &Spec, events: Events) -> Result<Arc<Self>> {
        let netns = sandbox::network_namespace(spec)?;
        let console = sandbox.directory.create().context("cannot make the pod's directory")?;
        let cgroup = cgroup::create(&sandbox.leaf)?;
        let annotations = spec.annotations().clone().into_iter().flatten().collect();
        let prepare = async {
            let admission = node::admit(tiffin_proto::node::Pod { pod: sandbox.pod.clone(), annotations }).await?;
            let Admission { origin, terms, receipt } = admission;
            Ok((Start::obtain(&sandbox.pod, origin, &terms, &cgroup).await?, terms, receipt))
        };
        let ((start, terms, receipt), link) = tokio::try_join!(biased; prepare, Link::open(netns))?;
        let Start { frozen, inheritance, files } = start;
        let Terms { size, settings, forkable, volumes, containers: declared, .. } = terms;

        let memory_limit = MemoryLimit::fit(&sandbox.leaf, &sandbox.pod.uid, frozen.size().memory)?;
        let site = Site::new(spec, &link, console, cgroup, volumes);
        let (inherited, strays) = inheritance.map(|inheritance| (inheritance.containers, inheritance.strays)).unzip();
        let strays = strays.unwrap_or_default();
        let snapshot = frozen.loaded_from().map(String::from);
        let wake = async {
            match site.wake(&sandbox, frozen, Some(site.tap.clone()), &strays, files).await {
                Err(error) => Err(node::damage(snapshot.clone()).await.unwrap_or(error)),
                woken => woken,
            }
        };
        let mut boundary = Boundary::new(link);
        let (machine, ()) = tokio::try_join!(biased; wake, boundary.apply(&settings))?;

        let listener = Listener::bind(&sandbox.directory.socket()).context("cannot listen for forks")?;
        sandbox.directory.claim_name().context("cannot listen for forks")?;
        let watch = declared.is_some().then(|| SettingsWatch::new(sandbox.pod.clone()));
        let pod = Arc::new(Self {
            sandbox,
            site,
            machine: watch::Sender::new(machine),
            events,
            forkable,
            memory_limit,
            started_limits: Mutex::default(),
            gate: RwLock::default(),
            reset_turn: Default::default(),
            handover: RwLock::default(),
            size: Mutex::new(size),
            is_pooled: watch::Sender::new(settings.is_pooled),
            settings: Mutex::new(settings),
            suspension: Suspension::new(),
            stopping: AtomicBool::default(),
            oom_score: AtomicI32::new(i32::MAX),
            roster: Mutex::new(Roster::new(declared, inherited)),
            tasks: Mutex::default(),
        });
        node::started(pod.sandbox.pod.clone(), resize::grow(&pod, size).await?, receipt).await?;
        tokio::spawn(pod.clone().run(listener, boundary, watch));
        if snapshot.is_some() {
            tokio::spawn(pod.clone().end_if_damaged(snapshot));
        }
        Ok(pod)
    }

    pub fn vm(&self) -> Arc<Vm> {
        self.machine.borrow().vm.clone()
    }

    pub fn shares(&self) -> Arc<Shares> {
        self.machine.borrow().shares.clone()
    }

    /// Whether a reset has taken this VM's place. Then nothing that it says or does counts.
    pub fn has_left(&self, vm: &Arc<Vm>) -> bool {
        !Arc::ptr_eq(vm, &self.machine.borrow().vm)
    }

    /// Gives the one that the pod has left.
    pub fn replace(&self, machine: Machine) -> Machine {
        self.machine.send_replace(machine)
    }

    pub fn settings(&self) -> MutexGuard<'_, Settings> {
        lock(&self.settings)
    }

    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        lock(&self.roster)
    }

    pub fn tasks(&self) -> MutexGuard<'_, HashMap<String, Arc<Task>>> {
        lock(&self.tasks)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// A node that runs out of memory is to rank the VM as the best protected of its containers, and not as a shim.
    pub fn lower_oom_score(&self, score: i32) -> Result<()> {
        let is_lower = self.oom_score.fetch_min(score, Ordering::Relaxed) > score;
        if is_lower && !self.is_stopping() { self.apply_oom_score(&self.vm()) } else { Ok(()) }
    }

    pub fn apply_oom_score(&self, vm: &Vm) -> Result<()> {
        let score = self.oom_score.load(Ordering::Relaxed).to_string();
        fs::write(format!("/proc/{}/oom_score_adj", vm.pid()), score).context("cannot set the VM's OOM score")
    }

    /// Ends the VM on containerd's order.
    pub async fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.vm().kill().await;
    }

    /// Ends a VM that is out of control.
    pub async fn abandon(&self, reason: Error) {
        if !self.is_stopping() {
            log::warn!("ending the VM: {reason:#}");
        }
        self.vm().kill().await;
    }

    /// Serves forks and follows the pod's settings for as long as the VM lives, and then ends every task, the sandbox last.
    async fn run(self: Arc<Self>, listener: Listener, boundary: Boundary, watch: Option<SettingsWatch>) {
        let forwarded_ports = loopback::relay(&self, boundary.link.loopback());
        tokio::select! {
            biased;
            () = self.tend_machines() => {}
            never = forwarded_ports => match never {},
            () = fork::serve(&self, listener) => {}
            Some(never) = OptionFuture::from(self.memory_limit.as_ref().map(MemoryLimit::keep)) => match never {},
            Err(error) = boundary.follow(&self, watch) => self.abandon(error).await,
        }
        let ordered = self.stopping.swap(true, Ordering::Relaxed);
        // A reset may have put another in the place of the one that ended.
        self.vm().kill().await;
        if !ordered {
            let message = format!("the pod's VM died; its console ends with {}", console_tail(&self.site.console));
            node::warn(self.sandbox.pod.clone(), "VMDied", message);
        }
        let (sandbox, containers): (Vec<_>, Vec<_>) =
            self.tasks().values().cloned().partition(|task| task.container.is_none());
        let processes: Vec<_> = containers.iter().flat_map(|task| task.processes()).collect();
        // Output and exits that the guest had sent still count.
        processes.iter().for_each(|process| process.stop_waiting_for_reader());
        let _ = timeout(BRIEF_DEADLINE, join_all(processes.iter().map(|process| process.detached()))).await;
        if self.suspension.has_begun() {
            self.suspension.hold(&containers).await;
        }
        for process in processes.iter().chain(sandbox.iter().map(|task| &task.first)) {
            process.exit(if ordered { KILLED } else { LOST });
        }
    }

    /// The guest would only meet the damage later, when it has more to lose.
    async fn end_if_damaged(self: Arc<Self>, snapshot: Option<String>) {
        let vm = self.vm();
        let _ = timeout(VERIFY_AFTER, vm.exited()).await;
        if let Some(damage) = node::damage(snapshot).await.filter(|_| !self.has_left(&vm)) {
            node::warn(self.sandbox.pod.clone(), "SnapshotDamaged", format!("the pod's VM is ended: {damage}"));
            self.abandon(damage).await;
        }
    }

    /// Ends when a VM does that the pod has not left.
    async fn tend_machines(&self) {
        let mut machines = self.machine.subscribe();
        loop {
            let Machine { vm, shares } = machines.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = machines.changed() => {}
                () = vm.exited() => return,
                () = shares.server_exited() => return self.abandon(anyhow!("its file server has ended")).await,
                never = clock::keep(vm.agent()) => match never {},
            }
        }
    }
}
