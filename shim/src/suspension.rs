//! Keeps the state of a Sandbox's pod that is being stopped.
//!
//! The VM is frozen in place of the stop signal, and ended. To containerd the containers run on until the state is
//! durable, whatever their grace period. So a drain waits for it, and upstream makes no new pod before.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tiffin_proto::Fd;
use tiffin_proto::node::{Request, Tenant};
use tiffin_proto::shim::{Bequest, Choice, Inheritance};
use tiffin_vm::{Frozen, Insistence};
use tokio::sync::{Mutex, SetOnce};
use tokio::time::{Instant, sleep};

use crate::deadline::briefly;
use crate::node;
use crate::pod::Pod;
use crate::process::KILLED;
use crate::task::Task;

/// How long a signal waits for the daemon and the API server to say what it means.
const PATIENCE: Duration = Duration::from_secs(600);
const FIRST_RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct Suspension {
    since: SystemTime,
    /// Held while one signal is being judged.
    turn: Mutex<()>,
    begun: SetOnce<()>,
    over: SetOnce<()>,
}

struct State {
    frozen: Frozen,
    inheritance: Inheritance,
    files: Option<Fd>,
    taken_at: SystemTime,
}

impl Suspension {
    pub fn new() -> Self {
        Self { since: SystemTime::now(), turn: Mutex::default(), begun: SetOnce::new(), over: SetOnce::new() }
    }

    pub fn has_begun(&self) -> bool {
        self.begun.initialized()
    }

    /// Ends the containers' execs at once, and the containers, without a failure, when their state is safe.
    pub async fn hold(&self, containers: &[Arc<Task>]) {
        for task in containers {
            task.processes().iter().filter(|it| it.pid != task.first.pid).for_each(|exec| exec.exit(KILLED));
        }
        self.over.wait().await;
        containers.iter().for_each(|task| task.first.exit(0));
    }
}

/// Whether a signal for a container or the sandbox is to be withheld.
pub async fn intercepts(pod: &Arc<Pod>) -> bool {
    let (suspension, Some(sandbox)) = (&pod.suspension, pod.settings().sandbox.clone()) else { return false };
    let _turn = suspension.turn.lock().await;
    if suspension.has_begun() || pod.is_stopping() || !pod.roster().has_living() {
        return suspension.has_begun();
    }
    let tenant = Tenant { pod: pod.sandbox.pod.clone(), sandbox, since: suspension.since };
    match async { anyhow::Ok(if is_wanted(&tenant).await? { Some(freeze(pod).await?) } else { None }) }.await {
        Ok(Some(state)) => drop(tokio::spawn(store(pod.clone(), tenant, state))),
        Ok(None) => {}
        Err(error) => node::warn(tenant.pod, "StateLost", format!("the pod stops without its state: {error:#}")),
    }
    suspension.has_begun()
}

async fn is_wanted(tenant: &Tenant) -> Result<bool> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        match node::call(Request::Stopping(tenant.clone())).await {
            Err(error) if Instant::now() < give_up => log::warn!("a signal has to wait: {error:#}"),
            answer => return answer,
        }
        sleep(FIRST_RETRY_AFTER).await;
    }
}

/// On success the VM has ended, and its last writes to the node's volumes have landed.
async fn freeze(pod: &Pod) -> Result<State> {
    let _alone = pod.gate.write().await;
    let (vm, shares) = (pod.vm(), pod.shares());
    let inheritance = Inheritance { volumes: shares.volumes(), ..pod.roster().bequeath(&Choice::Living)? };
    let saved = shares.clone();
    let frozen = vm.freeze_with(Insistence::Final, async move { saved.save().await }).await;
    if frozen.is_err() {
        let _ = briefly(vm.agent().resume_workload()).await;
    }
    let (frozen, files) = frozen.context("its VM did not freeze")?;
    let _ = pod.suspension.begun.set(());
    pod.stop().await;
    shares.drained().await;
    Ok(State { frozen, inheritance, files, taken_at: SystemTime::now() })
}

/// Tries for as long as the state lives. The daemon ends that once nobody wants it.
async fn store(pod: Arc<Pod>, tenant: Tenant, State { mut frozen, inheritance, files, taken_at }: State) {
    let warn = |reason, message| node::warn(tenant.pod.clone(), reason, message);
    let mut pause = FIRST_RETRY_AFTER;
    loop {
        let attempt = async {
            let machine = frozen.copy().await?.into_machine();
            let bequest = Box::new(Bequest { machine, inheritance: inheritance.clone(), files: files.clone() });
            node::call_once(Request::Suspend { tenant: tenant.clone(), bequest, taken_at }).await
        };
        let Err(error) = attempt.await else { break };
        if let Err(error) = frozen.check_alive().await {
            warn("StateLost", format!("{error:#}"));
            break;
        }
        warn(
            "SuspendFailed",
            format!(
                "its state stays frozen, and is written again in {pause:?}; to drop it, annotate the pod \
             tiffin.dev/suspend=cold: {error:#}"
            ),
        );
        sleep(pause).await;
        pause = LONGEST_RETRY_AFTER.min(pause * 2);
    }
    let _ = pod.suspension.over.set(());
}
