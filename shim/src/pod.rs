//! A pod's VM, from its thaw to its end.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use futures::future::{OptionFuture, join_all, try_join_all};
use oci_spec::runtime::Spec;
use tiffin_egress::{Link, Policy};
use tiffin_proto::Fd;
use tiffin_proto::channel::Listener;
use tiffin_proto::guest::Identity;
use tiffin_proto::node::{Admission, Origin};
use tiffin_proto::shim::{Inheritance, Request};
use tiffin_vm::{Cgroup, Frozen, Home, Install, Vm, console_tail};
use tokio::sync::RwLock;
use tokio::time::timeout;

use crate::events::Events;
use crate::memory_limit::MemoryLimit;
use crate::node::RightsWatch;
use crate::process::{KILLED, LOST, lock};
use crate::roster::Roster;
use crate::sandbox::{self, Sandbox};
use crate::shares::Shares;
use crate::task::Task;
use crate::{cgroup, clock, container, fork, loopback, node, resize};

/// For work in the guest that a caller needs.
const DEADLINE: Duration = Duration::from_secs(60);
/// For work in the guest that a caller can do without.
const BRIEF_DEADLINE: Duration = Duration::from_secs(5);

pub struct Pod {
    pub sandbox: Arc<Sandbox>,
    pub vm: Vm,
    pub shares: Shares,
    pub events: Events,
    pub forkable: bool,
    pub memory_limit: Option<MemoryLimit>,
    /// The CPU and memory limits that each container last started with.
    pub started_limits: Mutex<HashMap<String, (u64, u64)>>,
    /// Shared by whatever changes the guest's containers, and held alone by a freeze.
    pub gate: RwLock<()>,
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
            Ok((obtain(&sandbox, &admission, &cgroup).await?, admission))
        };
        let (((frozen, inheritance, files), admission), link) = tokio::try_join!(biased; prepare, Link::open(netns))?;
        let Admission { size, unrestricted, forkable, volumes, containers: declared, .. } = admission;

        let memory_limit = MemoryLimit::fit(&sandbox.leaf, &sandbox.pod.uid, frozen.size().memory)?;
        let identity =
            Identity { hostname: spec.hostname().clone().unwrap_or_default(), network: Some(link.network()) };
        let home = Home { identity, tap: Some(link.tap()), console: console.try_clone()?, cgroup: Some(cgroup) };
        let (inherited, strays) = inheritance.map(|inheritance| (inheritance.containers, inheritance.strays)).unzip();
        let thaw = async {
            let vm = frozen.thaw(home).await.context("the VM did not start")?;
            in_time(settle(&vm, &sandbox, spec, &strays.unwrap_or_default())).await?;
            Ok(vm)
        };
        let (vm, ()) = tokio::try_join!(biased; thaw, link.connect(policy(unrestricted)))?;
        let shares = Shares::new(vm.file_requests(), &sandbox.leaf, volumes, files).await?;

        let listener = Listener::bind(&sandbox.directory.socket()).context("cannot listen for forks")?;
        sandbox.directory.claim_name().context("cannot listen for forks")?;
        let rights = declared.is_some().then(|| RightsWatch::new(sandbox.pod.clone()));
        let pod = Arc::new(Self {
            sandbox,
            vm,
            shares,
            events,
            forkable,
            memory_limit,
            started_limits: Mutex::default(),
            gate: RwLock::default(),
            stopping: AtomicBool::default(),
            oom_score: AtomicI32::new(i32::MAX),
            roster: Mutex::new(Roster::new(declared, inherited)),
            tasks: Mutex::default(),
        });
        resize::grow(&pod, size).await?;
        node::started(pod.sandbox.pod.clone()).await?;
        tokio::spawn(pod.clone().run(listener, link, rights, console));
        Ok(pod)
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
        if self.oom_score.fetch_min(score, Ordering::Relaxed) > score && !self.is_stopping() {
            let file = format!("/proc/{}/oom_score_adj", self.vm.pid());
            fs::write(file, score.to_string()).context("cannot set the VM's OOM score")?;
        }
        Ok(())
    }

    /// Ends the VM on containerd's order.
    pub async fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.vm.kill().await;
    }

    /// Ends a VM that is out of control.
    pub async fn abandon(&self, reason: Error) {
        if !self.is_stopping() {
            log::warn!("ending the VM: {reason:#}");
        }
        self.vm.kill().await;
    }

    /// Serves forks and follows the pod's rights for as long as the VM lives, and then ends every task, the sandbox last.
    async fn run(self: Arc<Self>, listener: Listener, link: Link, rights: Option<RightsWatch>, console: File) {
        let forwarded_ports = loopback::relay(self.vm.agent().clone(), link.loopback());
        tokio::select! {
            biased;
            () = self.vm.exited() => {}
            () = self.shares.server_exited() => self.abandon(anyhow!("its file server has ended")).await,
            never = clock::keep(self.vm.agent()) => match never {},
            never = forwarded_ports => match never {},
            () = fork::serve(&self, listener) => {}
            Some(never) = OptionFuture::from(self.memory_limit.as_ref().map(MemoryLimit::keep)) => match never {},
            Err(error) = enforce(link, rights) => self.abandon(error).await,
        }
        let ordered = self.stopping.swap(true, Ordering::Relaxed);
        if !ordered {
            let message = format!("the pod's VM died; its console ends with {}", console_tail(&console));
            node::warn(self.sandbox.pod.clone(), "VMDied", message);
        }
        let (sandbox, containers): (Vec<_>, Vec<_>) =
            self.tasks().values().cloned().partition(|task| task.container.is_none());
        let processes: Vec<_> = containers.iter().flat_map(|task| task.processes()).collect();
        // Output and exits that the guest had sent still count.
        processes.iter().for_each(|process| process.stop_waiting_for_reader());
        let _ = timeout(BRIEF_DEADLINE, join_all(processes.iter().map(|process| process.detached()))).await;
        for process in processes.iter().chain(sandbox.iter().map(|task| &task.first)) {
            process.exit(if ordered { KILLED } else { LOST });
        }
    }
}

fn policy(unrestricted: bool) -> Policy {
    if unrestricted { Policy::Unrestricted } else { Policy::Deny }
}

/// Fails only if a right cannot be taken away, which the VM must not survive.
async fn enforce(link: Link, watch: Option<RightsWatch>) -> Result<Infallible> {
    let Some(mut watch) = watch else { return std::future::pending().await };
    loop {
        let policy = policy(watch.next().await.unrestricted);
        match link.connect(policy).await {
            Err(error) if policy == Policy::Unrestricted => {
                log::error!("cannot grant a right: {error:#}")
            }
            other => other?,
        }
    }
}

/// A clone also gets its source's containers, and the state of its file server.
async fn obtain(
    sandbox: &Sandbox,
    admission: &Admission,
    cgroup: &Cgroup,
) -> Result<(Frozen, Option<Inheritance>, Option<Fd>)> {
    match &admission.origin {
        Origin::Template(template) => {
            Ok((Frozen::load(&Install::beside_current_exe()?, template.clone(), Some(cgroup)).await?, None, None))
        }
        Origin::Fork { name, uid } => {
            let (containers, share_volumes) = (admission.containers.clone(), admission.share_volumes.clone());
            let request = Request::Fork { uid: uid.clone(), containers, share_volumes };
            let (frozen, inheritance, files) = fork::request(&sandbox.pod.namespace, name, request).await?;
            Ok((frozen, Some(inheritance), files))
        }
    }
}

/// Sets the pod's sysctls and process limit, and removes the containers that it has not declared, in one round trip.
async fn settle(vm: &Vm, sandbox: &Sandbox, spec: &Spec, strays: &[String]) -> Result<()> {
    let sysctls: BTreeMap<_, _> = spec.linux().iter().flat_map(|linux| linux.sysctl().clone()).flatten().collect();
    let own_cgroup = cgroup::of_pod(&sandbox.leaf, &sandbox.pod.uid);
    let processes = own_cgroup.and_then(|cgroup| cgroup::read_number(cgroup, "pids.max").ok());
    let removed = try_join_all(strays.iter().map(|name| container::remove(vm, name)));
    tokio::try_join!(biased; vm.agent().set_sysctls(sysctls), vm.agent().limit_processes(processes), removed).map(drop)
}

pub async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(DEADLINE, call).await
}

pub async fn briefly<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(BRIEF_DEADLINE, call).await
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(deadline, call).await.map_err(|_| anyhow!("the guest did not answer within {deadline:?}"))?
}
