//! containerd's task API.

use std::fs;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use containerd_shim::api::*;
use containerd_shim::protos::types::task::ProcessInfo;
use containerd_shim::{ExitSignal, TtrpcContext, TtrpcResult};

use crate::container::Container;
use crate::error::{Error, to_ttrpc, unsupported};
use crate::events::{Events, to_any};
use crate::late::Caller;
use crate::pod::Pod;
use crate::process::{State, next_pid};
use crate::sandbox::Sandbox;
use crate::task::Task;
use crate::{deadline, metrics, spec};

const PROGRAM_FILE: &str = "shim-binary-path";
/// How long a shim with no task left waits for its last reply and events to reach containerd.
const LINGER: Duration = Duration::from_secs(3);
/// How long a shim without a sandbox waits for containerd to delete the other tasks, which it may have forgotten.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(120);

pub struct Service {
    events: Events,
    exit: Arc<ExitSignal>,
    /// Set before anything is made, so that a start that is given up halfway can be cleaned up.
    sandbox: OnceLock<Arc<Sandbox>>,
    pod: OnceLock<Arc<Pod>>,
}

impl Service {
    pub fn new(events: Events, exit: Arc<ExitSignal>) -> Self {
        Self { events, exit, sandbox: OnceLock::new(), pod: OnceLock::new() }
    }

    fn task(&self, id: &str) -> TtrpcResult<Arc<Task>> {
        let task = self.pod.get().and_then(|pod| pod.tasks().get(id).cloned());
        task.ok_or_else(|| to_ttrpc(Error::NotFound(format!("there is no task {id}")).into()))
    }

    fn is_idle(&self) -> bool {
        self.pod.get().is_none_or(|pod| pod.tasks().is_empty())
    }

    async fn create_sandbox(&self, request: CreateTaskRequest) -> Result<u32> {
        let spec = spec::load(Path::new(&request.bundle))?;
        ensure!(spec::annotation(&spec, "container-type")? == "sandbox", "the pod's sandbox is not running");
        let sandbox = Arc::new(Sandbox::new(&request.id, &spec)?);
        if self.sandbox.set(sandbox.clone()).is_err() {
            bail!(Error::Exists("the pod's sandbox".into()));
        }
        let pod = match Pod::start(sandbox, &spec, self.events.clone()).await {
            Ok(pod) => self.pod.get_or_init(|| pod),
            Err(error) => {
                self.clean_up().await;
                return Err(error);
            }
        };
        let pid = pod.vm().pid().as_raw() as u32;
        let first = Task::first_process(pod, &request, pid)?;
        Task::add(pod, request, first, None);
        Ok(pid)
    }

    async fn clean_up(&self) {
        if let Some(sandbox) = self.sandbox.get()
            && let Err(error) = sandbox.clean_up().await
        {
            log::error!("{error:#}");
        }
    }
}

async fn create_container(pod: Arc<Pod>, request: CreateTaskRequest, caller: Caller) -> Result<u32> {
    if pod.tasks().contains_key(&request.id) {
        bail!(Error::Exists(format!("task {}", request.id)));
    }
    name_this_program(&pod, Path::new(&request.bundle))?;
    let pid = next_pid();
    let first = Task::first_process(&pod, &request, pid)?;
    let container = Container::create(&pod, &request, caller).await?;
    ensure!(!pod.is_stopping(), Error::WrongState("the pod's VM has ended".into()));
    Task::add(&pod, request, first, Some(container));
    Ok(pid)
}

/// containerd notes the shim's path only in the sandbox's bundle. After a restart it would look for the shim of each
/// container on its `PATH`, and forget the container.
fn name_this_program(pod: &Pod, bundle: &Path) -> Result<()> {
    let tasks = pod.tasks();
    let sandbox = tasks.get(&pod.sandbox.id).context("the pod's sandbox is not running")?;
    let copied = fs::copy(Path::new(&sandbox.bundle).join(PROGRAM_FILE), bundle.join(PROGRAM_FILE));
    copied.map(drop).with_context(|| format!("cannot copy {PROGRAM_FILE} from the sandbox's bundle"))
}

/// ttrpc drops a call when containerd restarts or its deadline passes.
async fn to_the_end<T: Send + 'static>(change: impl Future<Output = Result<T>> + Send + 'static) -> TtrpcResult<T> {
    deadline::to_the_end(change).await.map_err(to_ttrpc)
}

#[async_trait]
impl containerd_shim::Task for Service {
    async fn create(&self, call: &TtrpcContext, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        if !request.checkpoint.is_empty() {
            return Err(to_ttrpc(unsupported("restoring a container from a CRIU checkpoint")));
        }
        let (caller, _presence) = Caller::new(call.timeout_nano);
        let pid = match self.pod.get() {
            None => self.create_sandbox(request).await.map_err(to_ttrpc)?,
            Some(pod) => to_the_end(create_container(pod.clone(), request, caller)).await?,
        };
        Ok(CreateTaskResponse { pid, ..Default::default() })
    }

    async fn start(&self, _: &TtrpcContext, request: StartRequest) -> TtrpcResult<StartResponse> {
        let task = self.task(&request.id)?;
        let pid = to_the_end(async move { task.start(&request.exec_id).await }).await?;
        Ok(StartResponse { pid, ..Default::default() })
    }

    async fn state(&self, _: &TtrpcContext, request: StateRequest) -> TtrpcResult<StateResponse> {
        let task = self.task(&request.id)?;
        let process = task.process(&request.exec_id).map_err(to_ttrpc)?;
        let (state, stdio) = (process.state(), process.stdio.clone());
        let status = match state {
            State::Created | State::Starting if request.exec_id.is_empty() && task.has_late_start() => Status::RUNNING,
            State::Created | State::Starting => Status::CREATED,
            State::Running => Status::RUNNING,
            State::Exited(_) => Status::STOPPED,
        };
        Ok(StateResponse {
            id: request.id,
            exec_id: request.exec_id,
            bundle: task.bundle.clone(),
            pid: process.pid,
            status: status.into(),
            stdin: stdio.stdin,
            stdout: stdio.stdout,
            stderr: stdio.stderr,
            terminal: stdio.terminal,
            exit_status: state.exited().map_or(0, |exited| exited.code),
            exited_at: state.exited().map(|exited| exited.at.into()).into(),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        let process = self.task(&request.id)?.process(&request.exec_id).map_err(to_ttrpc)?;
        let exited = process.wait().await;
        Ok(WaitResponse { exit_status: exited.code, exited_at: Some(exited.at.into()).into(), ..Default::default() })
    }

    async fn kill(&self, _: &TtrpcContext, request: KillRequest) -> TtrpcResult<Empty> {
        let task = self.task(&request.id)?;
        to_the_end(async move { task.kill(&request.exec_id, request.signal, request.all).await }).await?;
        Ok(Empty::new())
    }

    async fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        let task = self.task(&request.id)?;
        let is_sandbox = task.container.is_none();
        let (pid, exited) = to_the_end(async move { task.delete(&request.exec_id).await }).await?;
        if is_sandbox || self.is_idle() {
            // When the VM dies, the sandbox may be deleted before a container, and then no `Shutdown` follows.
            let (exit, patience) = (self.exit.clone(), if self.is_idle() { LINGER } else { FORGOTTEN_AFTER });
            tokio::spawn(async move {
                tokio::time::sleep(patience).await;
                exit.signal();
            });
        }
        let exited_at = Some(exited.at.into()).into();
        Ok(DeleteResponse { pid, exit_status: exited.code, exited_at, ..Default::default() })
    }

    async fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        self.task(&request.id)?.add_exec(request).map_err(to_ttrpc)?;
        Ok(Empty::new())
    }

    async fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        let [rows, columns] = [request.height, request.width].map(|cells| cells.try_into().unwrap_or(u16::MAX));
        let process = self.task(&request.id)?.process(&request.exec_id);
        process.and_then(|process| process.resize(rows, columns)).map_err(to_ttrpc)?;
        Ok(Empty::new())
    }

    async fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> TtrpcResult<Empty> {
        let process = self.task(&request.id)?.process(&request.exec_id).map_err(to_ttrpc)?;
        if request.stdin {
            process.close_stdin();
        }
        Ok(Empty::new())
    }

    /// Lists the processes that containerd has started, and not their children in the guest.
    async fn pids(&self, _: &TtrpcContext, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        let processes = self.task(&request.id)?.processes();
        let processes = processes.iter().map(|process| ProcessInfo { pid: process.pid, ..Default::default() });
        Ok(PidsResponse { processes: processes.collect(), ..Default::default() })
    }

    /// No pause process runs, so the sandbox uses nothing.
    async fn stats(&self, _: &TtrpcContext, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        let task = self.task(&request.id)?;
        let metrics = match &task.container {
            Some(container) => container.metrics(&task.pod).await.map_err(to_ttrpc)?,
            None => metrics::parse(&Default::default()),
        };
        let stats = to_any(metrics::PACKAGE, &metrics).map_err(to_ttrpc)?;
        Ok(StatsResponse { stats: Some(stats).into(), ..Default::default() })
    }

    async fn update(&self, _: &TtrpcContext, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        let task = self.task(&request.id)?;
        let resize = async move {
            task.container("a resize")?.resize(&task.pod, serde_json::from_slice(&request.resources.value)?).await
        };
        to_the_end(resize).await?;
        Ok(Empty::new())
    }

    async fn connect(&self, _: &TtrpcContext, request: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        let task_pid = self.task(&request.id).map_or(0, |task| task.first.pid);
        Ok(ConnectResponse { shim_pid: std::process::id(), task_pid, ..Default::default() })
    }

    /// containerd may send this after each task's delete.
    async fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        if self.is_idle() {
            self.clean_up().await;
            self.events.flush().await;
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}
