//! What the tests share: a containerd, a pod in it that ticks, and one checkpoint of that pod.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_cri::v1::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tiffin_bare::BUSYBOX;
use tokio::sync::{Mutex, MutexGuard, OnceCell};

use super::client::{CheckpointPodRequest, Cri, NAME, PATIENT, RestorePodRequest};
use crate::world::until;

pub const CONTAINERS: [&str; 2] = ["main", "side"];
/// Prints a secret that is only in its memory, a count, and the time.
const TICK: &str = "read secret </proc/sys/kernel/random/uuid
    while :; do n=$((n + 1)); echo $secret $n $EPOCHSECONDS; sleep 1; done";

pub struct Source {
    pub pod: Pod,
    /// A further container of that pod, which is never started.
    pub unstarted: String,
    pub under_runc: Pod,
    pub checkpoint: String,
    checkpoint_files: Files,
    /// No container had ticked more often by the checkpoint's end.
    pub ticks_at_checkpoint: u64,
}

pub struct Pod {
    pub plan: Plan,
    pub id: String,
    pub containers: Vec<String>,
}

#[derive(Clone)]
pub struct Plan {
    pub sandbox: PodSandboxConfig,
    pub containers: Vec<ContainerConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tick {
    pub secret: String,
    pub count: u64,
    pub time: u64,
}

/// The mode, size and time of the last change of each, by name.
pub type Files = BTreeMap<String, (u32, u64, i64, i64)>;

impl Source {
    /// The tests take turns, since each looks at all that containerd has.
    pub async fn get() -> Result<(MutexGuard<'static, Self>, Cri)> {
        static SOURCE: OnceCell<Result<Mutex<Source>>> = OnceCell::const_new();
        let source = SOURCE.get_or_init(async || Self::start().await.map(Mutex::new)).await;
        let source = source.as_ref().map_err(|error| anyhow!("there is no source: {error:#}"))?;
        Ok((source.lock().await, Cri::connect("cri").await?))
    }

    async fn start() -> Result<Self> {
        start_containerd()?;
        let cri = Cri::connect("cri").await?;
        let mut idle = Plan::new("runc")?;
        idle.containers.truncate(1);
        idle.containers[0].args = vec!["exec sleep 86400".into()];
        let (pod, under_runc) = tokio::try_join!(Plan::new("source")?.run(&cri, "tiffin"), idle.run(&cri, "runc"))?;
        let unstarted = pod.create(&cri, container("unstarted", &scratch()?)).await?;
        pod.await_ticks(1).await?;
        let checkpoint = scratch()?;
        cri.checkpoint_pod(pod.checkpoint_into(&checkpoint), PATIENT).await?;
        let ticks_at_checkpoint = CONTAINERS.iter().fold(0, |most, name| most.max(pod.plan.ticks(name).len() as u64));
        Ok(Self { pod, unstarted, under_runc, checkpoint_files: files(&checkpoint)?, checkpoint, ticks_at_checkpoint })
    }

    pub fn check_checkpoint_is_untouched(&self) -> Result<()> {
        let now = files(&self.checkpoint)?;
        ensure!(now == self.checkpoint_files, "the checkpoint was {:?}, and is {now:?}", self.checkpoint_files);
        Ok(())
    }

    /// containerd's sandboxes, containers and tasks, but for the shared ones.
    pub async fn leftovers(&self, cri: &Cri) -> Result<BTreeSet<String>> {
        let sandboxes = cri.runtime().list_pod_sandbox(ListPodSandboxRequest::default()).await?.into_inner().items;
        let containers = cri.runtime().list_containers(ListContainersRequest::default()).await?.into_inner().containers;
        let tasks = files(&task_directory())?.into_keys();
        let ids = sandboxes.into_iter().map(|it| it.id).chain(containers.into_iter().map(|it| it.id)).chain(tasks);
        let has = |pod: &Pod, id: &String| pod.id == *id || pod.containers.contains(id);
        Ok(ids.filter(|id| !has(&self.pod, id) && !has(&self.under_runc, id) && *id != self.unstarted).collect())
    }
}

/// It ends when its input does, which is when this process ends.
fn start_containerd() -> Result<()> {
    static KEEPER: OnceLock<Child> = OnceLock::new();
    let script = include_str!("../../../../lab/src/suite/critest/with-containerd.sh");
    let mut keeper = Command::new("sh");
    keeper.args(["-c", script, "with-containerd", NAME, "sh", "-c", "echo ready; cat"]).env("IMAGES", BUSYBOX);
    let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(keeper.stdout.take().context("the output is not piped")?);
    KEEPER.get_or_init(|| keeper);
    output.lines().next().context("containerd did not start")??;
    Ok(())
}

/// A sandbox has an entry here from before its shim starts, which is before containerd lists it.
pub fn task_directory() -> String {
    format!("/run/{NAME}/io.containerd.runtime.v2.task/k8s.io")
}

/// An empty directory, which goes with containerd.
pub fn scratch() -> Result<String> {
    Ok(tempfile::tempdir_in(format!("/var/lib/{NAME}/tmp"))?.keep().display().to_string())
}

pub fn files(directory: &str) -> Result<Files> {
    let state = |it: Metadata| (it.mode() & 0o777, it.len(), it.ctime(), it.ctime_nsec());
    // An entry can go while it is listed.
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.filter_map(|it| Some((it.file_name().into_string().ok()?, state(it.metadata().ok()?)))).collect())
}

impl Plan {
    /// Its hostname, its label `pod`, its annotation `pod` and its file `/data/pod` all have its name.
    pub fn new(name: &str) -> Result<Self> {
        let data = scratch()?;
        fs::write(format!("{data}/pod"), name)?;
        let named = || [("pod".to_owned(), name.to_owned())].into();
        let uid = format!("{name}-{:x}", fastrand::u64(..));
        let sandbox = PodSandboxConfig {
            metadata: Some(PodSandboxMetadata { name: name.into(), uid, namespace: NAME.into(), attempt: 0 }),
            hostname: name.into(),
            log_directory: scratch()?,
            labels: named(),
            annotations: named(),
            linux: Some(LinuxPodSandboxConfig {
                cgroup_parent: "critests.slice".into(),
                resources: memory_limit(128 << 20),
                ..Default::default()
            }),
            ..Default::default()
        };
        let containers =
            CONTAINERS.map(|it| ContainerConfig { labels: named(), annotations: named(), ..container(it, &data) });
        Ok(Self { sandbox, containers: containers.into() })
    }

    async fn run(self, cri: &Cri, handler: &str) -> Result<Pod> {
        let request = RunPodSandboxRequest { config: Some(self.sandbox.clone()), runtime_handler: handler.into() };
        let id = cri.runtime().run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
        let mut pod = Pod { plan: self, id, containers: Vec::new() };
        for config in pod.plan.containers.clone() {
            let container = pod.create(cri, config).await?;
            cri.start(&container).await?;
            pod.containers.push(container);
        }
        Ok(pod)
    }

    pub fn restore_from(&self, checkpoint: &str) -> RestorePodRequest {
        RestorePodRequest {
            checkpoint_path: checkpoint.into(),
            config: Some(self.sandbox.clone()),
            runtime_handler: "tiffin".into(),
            options: Default::default(),
            container_configs: self.containers.clone(),
        }
    }

    /// From a container's log, which it has once it is started.
    pub fn ticks(&self, container: &str) -> Vec<Tick> {
        let log = fs::read_to_string(format!("{}/{container}.log", self.sandbox.log_directory)).unwrap_or_default();
        let tick = |line: &str| match Vec::from_iter(line.strip_suffix('\n')?.split(' '))[..] {
            [_, "stdout", "F", secret, count, time] => {
                Some(Tick { secret: secret.into(), count: count.parse().ok()?, time: time.parse().ok()? })
            }
            _ => None,
        };
        log.split_inclusive('\n').filter_map(tick).collect()
    }

    /// Waits for this many further ticks.
    pub async fn await_ticks(&self, container: &str, more: usize) -> Result<()> {
        let goal = self.ticks(container).len() + more;
        until(&format!("{container} ticks"), async || Ok(self.ticks(container).len() >= goal)).await
    }
}

pub fn memory_limit(bytes: i64) -> Option<LinuxContainerResources> {
    Some(LinuxContainerResources { memory_limit_in_bytes: bytes, ..Default::default() })
}

fn container(name: &str, data: &str) -> ContainerConfig {
    let own_processes = NamespaceOption { pid: NamespaceMode::Container.into(), ..Default::default() };
    let security = LinuxContainerSecurityContext { namespace_options: Some(own_processes), ..Default::default() };
    ContainerConfig {
        metadata: Some(ContainerMetadata { name: name.into(), attempt: 0 }),
        image: Some(ImageSpec { image: BUSYBOX.into(), ..Default::default() }),
        command: vec!["sh".into(), "-c".into()],
        args: vec![TICK.into()],
        envs: vec![KeyValue { key: "TOKEN".into(), value: "first".into() }],
        mounts: vec![Mount {
            container_path: "/data".into(),
            host_path: data.into(),
            readonly: true,
            ..Default::default()
        }],
        log_path: format!("{name}.log"),
        linux: Some(LinuxContainerConfig { security_context: Some(security), resources: None }),
        ..Default::default()
    }
}

impl Pod {
    async fn create(&self, cri: &Cri, config: ContainerConfig) -> Result<String> {
        let (pod_sandbox_id, sandbox_config) = (self.id.clone(), Some(self.plan.sandbox.clone()));
        let request = CreateContainerRequest { pod_sandbox_id, config: Some(config), sandbox_config };
        Ok(cri.runtime().create_container(request).await?.into_inner().container_id)
    }

    pub fn checkpoint_into(&self, directory: &str) -> CheckpointPodRequest {
        CheckpointPodRequest {
            pod_sandbox_id: self.id.clone(),
            output_path: directory.into(),
            container_ids: self.containers.clone(),
            options: Default::default(),
        }
    }

    /// Until the result is dropped, its shim answers nobody.
    pub fn stall_shim(&self) -> Result<Stalled> {
        let found = Command::new("pgrep")
            .args(["-f", &format!("^/opt/tiffin/bin/containerd-shim.* -id {}", self.id)])
            .output()?;
        let shim = Pid::from_raw(String::from_utf8(found.stdout)?.trim().parse().context("not exactly one shim")?);
        kill(shim, Signal::SIGSTOP)?;
        Ok(Stalled(shim))
    }

    /// Shows that each of its containers runs.
    pub async fn await_ticks(&self, more: usize) -> Result<()> {
        futures::future::try_join_all(CONTAINERS.map(|name| self.plan.await_ticks(name, more))).await.map(drop)
    }
}

pub struct Stalled(Pid);

impl Drop for Stalled {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}
