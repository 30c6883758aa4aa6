//! One container in the guest: made anew, or inherited from a frozen state.

use std::fs::OpenOptions;
use std::io::Write;
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use containerd_shim::api::CreateTaskRequest;
use containerd_shim::protos::api::Mount;
use containerd_shim::protos::cgroups_v2::metrics::Metrics;
use containerd_shim::protos::events::task::TaskOOM;
use oci_spec::runtime::{LinuxResources, Spec};
use tiffin_proto::builtin::WAIT;
use tiffin_proto::guest::{self, PidNamespace};
use tiffin_proto::monitor::Layer;
use tiffin_proto::shim::Record;
use tiffin_vm::{Vm, agent};

use crate::deadline::{BRIEF_DEADLINE, briefly, in_time, within};
use crate::late::{self, Caller, Late};
use crate::mirror::{self, Watched};
use crate::pod::Pod;
use crate::process::{Process, lock};
use crate::roster::Plan;
use crate::volumes::{TerminationLog, Volumes};
use crate::{devices, metrics, node, resize, rootfs, sdk, spec};

/// The most variables that an event names.
const NAMED_VARIABLES: usize = 20;

pub struct Container {
    pub name: String,
    task_id: String,
    bundle: PathBuf,
    rootfs: Vec<Mount>,
    plan: Plan,
    /// What an inherited container had used before it was frozen.
    inherited_use: Mutex<Metrics>,
    /// Its limits, once they are no longer those in its bundle.
    resized: Mutex<Option<LinuxResources>>,
    /// Until the start.
    duties: Mutex<Duties>,
    /// Its layers had not come by the time that containerd needed an answer.
    pub is_late: bool,
    /// Until the start.
    pub late: Mutex<Option<Late>>,
}

/// All that a new container is made from, but for its layers.
pub struct Draft {
    spec: Spec,
    record: Record,
}

/// What the shim does for a container while it runs, and when it ends.
#[derive(Default)]
struct Duties {
    watched: Vec<Watched>,
    termination_log: Option<TerminationLog>,
}

impl Container {
    pub async fn create(pod: &Pod, request: &CreateTaskRequest, caller: Caller) -> Result<Self> {
        let mut spec = spec::load(Path::new(&request.bundle))?;
        let record = describe(pod, &spec)?;
        let name = record.observed.name.clone();
        let waits = spec.process().as_ref().and_then(|it| it.args().as_ref()).is_some_and(|args| *args == [WAIT]);
        let plan = if waits { Plan::Wait } else { pod.roster().plan(&record)? };
        let (inherited_use, resized, duties, late) = Default::default();
        let mut made = Self {
            name,
            task_id: request.id.clone(),
            bundle: request.bundle.clone().into(),
            rootfs: request.rootfs.clone(),
            plan,
            inherited_use,
            resized,
            duties,
            is_late: false,
            late,
        };
        if plan == Plan::Wait {
            return Ok(made);
        }
        if plan == Plan::Succeed {
            // It may be the only one to mount an emptyDir, which this pod is to be charged for.
            let _no_freeze = pod.gate.read().await;
            let volumes = Volumes::attach(pod, &made.name, &request.id, &spec::take_binds(&mut spec)).await?;
            if let Some(log) = volumes.termination_log {
                write_message(&log.host, pod.roster().message(&made.name))?;
            }
            return Ok(made);
        }

        spec::check(&spec)?;
        pod.lower_oom_score(spec.process().as_ref().and_then(|process| process.oom_score_adj()).unwrap_or(0))?;
        resize::follow_restart(pod, &made.name, &spec).await?;
        if plan == Plan::Adopt {
            let _no_freeze = pod.gate.read().await;
            made.adopt(pod, spec).await?;
            warn_of_env_changes(pod, &record);
        } else {
            let mut layers = late::layers(pod, &record.observed.image, rootfs::layer_directories(&request.rootfs)?);
            let draft = Draft { spec, record };
            match caller.wait_for(&mut layers).await? {
                Some(layers) => {
                    let _no_freeze = pod.gate.read().await;
                    made.make(pod, draft, layers).await?;
                }
                None => (made.is_late, *lock(&made.late)) = (true, Some(Late { draft, layers })),
            }
        }
        Ok(made)
    }

    /// Creates the container in the guest. No freeze may be under way.
    pub async fn make(&self, pod: &Pod, Draft { spec, record }: Draft, layers: Vec<Layer>) -> Result<()> {
        ensure!(!pod.roster().is_inherited(&self.name), "the pod was reset meanwhile");
        let vm = pod.vm();
        let create = async {
            let container = self.define(pod, spec).await?;
            in_time(vm.agent().create(container, vm.attach(layers).await?)).await
        };
        if let Err(error) = create.await {
            // A slow guest may still carry it out, and the name has to be free for the next attempt.
            let _ = remove(&vm, &self.name, BRIEF_DEADLINE).await;
            return Err(error);
        }
        pod.roster().created(record);
        Ok(())
    }

    async fn adopt(&self, pod: &Pod, spec: Spec) -> Result<()> {
        let (container, vm) = (self.define(pod, spec).await?, pod.vm());
        let (adopted, used) = (vm.agent().adopt(container), vm.agent().read_cgroup(&self.name, &["cpu.stat"]));
        let ((), used) = in_time(async { tokio::try_join!(biased; adopted, used) }).await?;
        *lock(&self.inherited_use) = metrics::parse(&used);
        Ok(())
    }

    /// After a reset, goes on as the container of this name in the new VM.
    pub async fn revive(&self, pod: &Arc<Pod>, process: &Arc<Process>) -> Result<()> {
        self.adopt(pod, spec::load(&self.bundle)?).await?;
        let (vm, resized) = (pod.vm(), lock(&self.resized).clone());
        if let Some(resources) = resized {
            in_time(vm.agent().set_resources(&self.name, resources)).await?;
        }
        self.supervise(pod, process, in_time(vm.agent().start(&self.name, process.has_stdin())).await?);
        Ok(())
    }

    /// Gives the VM the container's disk, volumes and devices, and says where the guest finds them.
    async fn define(&self, pod: &Pod, mut spec: Spec) -> Result<guest::Container> {
        let name = self.name.clone();
        let disk = pod.vm().disk(&disk_name(&name), rootfs::writable_directory(&self.rootfs)?).await?;
        let Volumes { mounts, devices, watched, termination_log } =
            Volumes::attach(pod, &name, &self.task_id, &spec::take_binds(&mut spec)).await?;
        devices::attach(pod, &name, &mut spec, devices).await?;
        *lock(&self.duties) = Duties { watched, termination_log };
        Ok(guest::Container { name, pid_namespace: pid_namespace(pod, &spec)?, spec, mounts, disk })
    }

    pub async fn start(&self, pod: &Arc<Pod>, process: &Arc<Process>) -> Result<()> {
        if self.is_in_guest() {
            return self.start_after(pod, process, async { Ok(()) }).await;
        }
        process.start(async { Ok(()) }).await?;
        if self.plan == Plan::Wait {
            let process = process.clone();
            tokio::spawn(async move { process.stand_for(std::future::pending()).await });
        } else {
            pod.roster().started(&self.name);
            pod.roster().exited(&self.name, true);
            process.exit(0);
        }
        Ok(())
    }

    /// `first` is part of the start, so a signal waits for both.
    pub async fn start_after(
        &self,
        pod: &Arc<Pod>,
        process: &Arc<Process>,
        first: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let _no_freeze = pod.gate.read().await;
        let launch = async {
            first.await?;
            in_time(pod.vm().agent().start(&self.name, process.has_stdin())).await
        };
        let guest = process.start(launch).await?;
        pod.roster().started(&self.name);
        self.supervise(pod, process, guest);
        sdk::warm_up(pod, &self.name);
        Ok(())
    }

    /// Serves the container until it exits, or the pod leaves the present VM.
    fn supervise(&self, pod: &Arc<Pod>, process: &Arc<Process>, guest: agent::Process) {
        let (copy, vm) = (process.attach(guest), pod.vm());
        let Duties { watched, termination_log } = mem::take(&mut *lock(&self.duties));
        let (pod, process, name, container_id) =
            (pod.clone(), process.clone(), self.name.clone(), self.task_id.clone());
        tokio::spawn(async move {
            let exit = tokio::select! {
                exit = copy => exit,
                () = process.hung() => Err(anyhow::anyhow!("the guest did not kill container {name:?}")),
                never = mirror::follow(watched, vm.agent(), &name) => match never {},
            };
            let exit = match exit {
                _ if pod.has_left(&vm) => return,
                Ok(exit) => exit,
                Err(error) => return pod.abandon(error).await,
            };
            pod.roster().exited(&name, exit.code == 0);
            if let Err(error) = flush(&pod, &vm, &name, termination_log).await {
                log::warn!("lost the termination message of container {name:?}: {error:#}");
            }
            if exit.oom_killed {
                // containerd has to know the reason by the time that it sees the exit.
                pod.events.publish(TaskOOM { container_id, ..Default::default() });
                pod.events.flush().await;
            }
            process.exit(exit.code.into());
        });
    }

    pub async fn kill(&self, pod: &Arc<Pod>, process: &Process, signal: u32, all: bool) -> Result<()> {
        if process.signal(signal).await? {
            pod.roster().signalled(&self.name);
            if all {
                let (agent, name) = (pod.vm().agent().clone(), self.name.clone());
                tokio::spawn(async move { briefly(agent.kill(&name, signal as i32, true)).await });
            }
        }
        Ok(())
    }

    /// A guest that is slow or gone does not hold this up. It works in order, so the name is free by the next create.
    pub async fn delete(&self, pod: &Pod) {
        let _no_freeze = pod.gate.read().await;
        if pod.roster().is_inherited(&self.name) {
            return;
        }
        pod.roster().exited(&self.name, false);
        if self.is_in_guest()
            && !pod.is_stopping()
            && let Err(error) = remove(&pod.vm(), &self.name, BRIEF_DEADLINE).await
        {
            log::warn!("cannot delete container {:?} in the guest: {error:#}", self.name);
        }
    }

    pub async fn metrics(&self, pod: &Pod) -> Result<Metrics> {
        let files = match self.is_in_guest() && !pod.suspension.has_begun() {
            true => briefly(pod.vm().agent().read_cgroup(&self.name, metrics::FILES)).await?,
            false => Default::default(),
        };
        Ok(metrics::since(&lock(&self.inherited_use), metrics::parse(&files)))
    }

    pub async fn resize(&self, pod: &Pod, resources: LinuxResources) -> Result<()> {
        resize::follow(pod, &resources).await?;
        let _no_reset = pod.gate.read().await;
        in_time(pod.vm().agent().set_resources(&self.name, resources.clone())).await?;
        *lock(&self.resized) = Some(resources);
        Ok(())
    }

    fn is_in_guest(&self) -> bool {
        matches!(self.plan, Plan::Create | Plan::Adopt)
    }
}

/// The disk goes even if the guest does not answer, or it could write on where nothing measures it.
pub async fn remove(vm: &Vm, name: &str, deadline: Duration) -> Result<()> {
    let deleted = within(deadline, vm.agent().delete(name)).await;
    vm.remove_disk(&disk_name(name)).await.and(deleted)
}

fn disk_name(container: &str) -> String {
    format!("container {container}")
}

fn describe(pod: &Pod, spec: &Spec) -> Result<Record> {
    let process = spec.process().as_ref().context("the container has no process")?;
    let [args, env] = [process.args(), process.env()].map(|list| list.as_deref().unwrap_or_default());
    Ok(pod.roster().record(spec::annotation(spec, "container-name")?, spec::annotation(spec, "image-name")?, args, env))
}

fn pid_namespace(pod: &Pod, spec: &Spec) -> Result<PidNamespace> {
    let Some(pid) = spec::joined_pid(spec)? else { return Ok(PidNamespace::Own) };
    let tasks = pod.tasks();
    let task = tasks.values().find(|task| task.first.pid == pid).context("the target container is not running")?;
    Ok(task.container.as_ref().map_or(PidNamespace::Pod, |target| PidNamespace::Container(target.name.clone())))
}

fn warn_of_env_changes(pod: &Pod, record: &Record) {
    let mut names = pod.roster().env_changes(record);
    if names.len() > NAMED_VARIABLES {
        let more = names.split_off(NAMED_VARIABLES).len();
        names.push(format!("and {more} more"));
    }
    if !names.is_empty() {
        let (container, names) = (&record.observed.name, names.join(", "));
        let message = format!(
            "the running processes of container {container:?} keep the source's environment, which differs in {names}; \
             only new commands get this pod's"
        );
        node::warn(pod.sandbox.pod.clone(), "EnvironmentDiffers", message);
    }
}

/// The kubelet reads the termination log on the host, as soon as it learns of the exit.
async fn flush(pod: &Pod, vm: &Vm, container: &str, log: Option<TerminationLog>) -> Result<()> {
    let Some(TerminationLog { host, guest }) = log else { return Ok(()) };
    let message = briefly(vm.agent().read_mirror(container, &guest)).await?;
    write_message(&host, &message)?;
    pod.roster().left_message(container, message);
    Ok(())
}

fn write_message(log: &Path, message: &[u8]) -> Result<()> {
    let file = OpenOptions::new().write(true).truncate(true).custom_flags(nix::libc::O_NOFOLLOW).open(log);
    file.and_then(|mut file| file.write_all(message)).context("cannot write the termination message")
}
