//! A task of containerd: the sandbox, which stands for the VM, or one container with its execs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use containerd_shim::api::{CreateTaskRequest, ExecProcessRequest};
use containerd_shim::asynchronous::io::Stdio;
use containerd_shim::protos::events::task::{TaskCreate, TaskDelete, TaskExecAdded, TaskIO};
use nix::sys::signal::Signal;
use oci_spec::runtime as oci;
use tiffin_proto::builtin::Builtin;
use tiffin_proto::guest::Command;

use crate::container::Container;
use crate::deadline::in_time;
use crate::error::{Error, unsupported};
use crate::pod::Pod;
use crate::process::{Exited, KILLED, Process, lock, next_pid};
use crate::{builtin, suspension};

/// The signals that end a pause process.
const STOP_SIGNALS: [u32; 3] = [Signal::SIGINT as u32, Signal::SIGKILL as u32, Signal::SIGTERM as u32];

pub struct Task {
    pub id: String,
    pub bundle: String,
    pub pod: Arc<Pod>,
    pub first: Arc<Process>,
    /// Absent for the sandbox.
    pub container: Option<Container>,
    execs: Mutex<HashMap<String, Exec>>,
}

struct Exec {
    process: Arc<Process>,
    spec: Box<oci::Process>,
}

impl Task {
    /// The first process of the task that `request` asks for.
    pub fn first_process(pod: &Pod, request: &CreateTaskRequest, pid: u32) -> Result<Arc<Process>> {
        let stdio = Stdio::new(&request.stdin, &request.stdout, &request.stderr, request.terminal);
        Process::new(&request.id, None, pid, stdio, pod.events.clone()).map(Arc::new)
    }

    /// Adds a task to the pod, and tells containerd.
    pub fn add(pod: &Arc<Pod>, request: CreateTaskRequest, first: Arc<Process>, container: Option<Container>) {
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } = request;
        pod.events.publish(TaskCreate {
            container_id: id.clone(),
            bundle: bundle.clone(),
            rootfs,
            io: Some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into(),
            pid: first.pid,
            ..Default::default()
        });
        let task = Self { id: id.clone(), bundle, pod: pod.clone(), first, container, execs: Mutex::default() };
        pod.tasks().insert(id, Arc::new(task));
    }

    /// An empty id means the first process.
    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        match exec_id {
            "" => Ok(self.first.clone()),
            _ => self.with_exec(exec_id, |exec| exec.process.clone()),
        }
    }

    pub fn processes(&self) -> Vec<Arc<Process>> {
        lock(&self.execs).values().map(|exec| &exec.process).chain([&self.first]).cloned().collect()
    }

    pub fn container(&self, action: &str) -> Result<&Container> {
        self.container.as_ref().ok_or_else(|| unsupported(format!("{action} on a sandbox")))
    }

    pub fn add_exec(&self, request: ExecProcessRequest) -> Result<()> {
        self.container("exec")?;
        let ExecProcessRequest { exec_id, stdin, stdout, stderr, terminal, spec, .. } = request;
        let mut execs = lock(&self.execs);
        if exec_id.is_empty() || execs.contains_key(&exec_id) {
            bail!(Error::Exists(format!("process {exec_id:?}")));
        }
        let mut spec: Box<oci::Process> = serde_json::from_slice(&spec.value)?;
        spec.set_terminal(Some(terminal));
        let stdio = Stdio { stdin, stdout, stderr, terminal };
        let process = Arc::new(Process::new(&self.id, Some(&exec_id), next_pid(), stdio, self.pod.events.clone())?);
        execs.insert(exec_id.clone(), Exec { process, spec });
        self.pod.events.publish(TaskExecAdded { container_id: self.id.clone(), exec_id, ..Default::default() });
        Ok(())
    }

    pub async fn start(self: &Arc<Self>, exec_id: &str) -> Result<u32> {
        let process = self.process(exec_id)?;
        match &self.container {
            None => process.start(async { Ok(()) }).await?,
            Some(container) if exec_id.is_empty() => {
                let late = lock(&container.late).take();
                match late {
                    Some(late) => drop(tokio::spawn(late.start(self.clone()))),
                    None => container.start(&self.pod, &process).await?,
                }
            }
            Some(container) => self.start_exec(container, exec_id, process.clone()).await?,
        }
        Ok(process.pid)
    }

    /// containerd has been told that the container runs, whether or not it does yet.
    pub fn has_late_start(&self) -> bool {
        self.container.as_ref().is_some_and(|container| container.is_late && lock(&container.late).is_none())
    }

    async fn start_exec(&self, container: &Container, exec_id: &str, process: Arc<Process>) -> Result<()> {
        let (pod, spec) = (self.pod.clone(), self.with_exec(exec_id, |exec| exec.spec.clone())?);
        if let Some(builtin) = Builtin::parse(spec.args().as_deref().unwrap_or_default()) {
            process.start(async { Ok(()) }).await?;
            tokio::spawn(builtin::run(pod, builtin, process));
            return Ok(());
        }
        if self.has_late_start() {
            self.first.launched().await;
        }
        drop(pod.handover.read().await);
        let vm = pod.vm();
        let launch = in_time(vm.agent().exec(&container.name, Command::Process(spec), process.has_stdin()));
        let copy = process.attach(process.start(launch).await?);
        tokio::spawn(async move {
            tokio::select! {
                exit = copy => match exit {
                    Ok(exit) => process.exit(exit.code.into()),
                    Err(_) if pod.has_left(&vm) => process.exit(KILLED),
                    Err(error) => pod.abandon(error).await,
                },
                () = process.hung() => process.exit(KILLED),
            }
        });
        Ok(())
    }

    /// Never waits for the guest: after an error here, containerd would not go on to SIGKILL.
    pub async fn kill(&self, exec_id: &str, signal: u32, all: bool) -> Result<()> {
        if exec_id.is_empty() && self.first.state().exited().is_none() && suspension::intercepts(&self.pod).await {
            return Ok(());
        }
        match &self.container {
            None if self.first.state().exited().is_some() => {
                bail!(Error::NotFound("the VM has ended".into()))
            }
            None if STOP_SIGNALS.contains(&signal) => self.pod.stop().await,
            None => {}
            Some(container) if exec_id.is_empty() => container.kill(&self.pod, &self.first, signal, all).await?,
            Some(_) => drop(self.process(exec_id)?.signal(signal).await?),
        }
        Ok(())
    }

    /// A delete that fails can be tried again.
    pub async fn delete(&self, exec_id: &str) -> Result<(u32, Exited)> {
        let process = self.process(exec_id)?;
        let exited = process.retire()?;
        if !exec_id.is_empty() {
            lock(&self.execs).remove(exec_id);
            return Ok((process.pid, exited));
        }
        match &self.container {
            Some(container) => container.delete(&self.pod).await,
            None => {
                self.pod.stop().await;
                self.pod.sandbox.clean_up().await?;
            }
        }
        if self.pod.tasks().remove(&self.id).is_some() {
            self.processes().iter().for_each(|process| process.exit(KILLED));
            self.pod.events.publish(TaskDelete {
                container_id: self.id.clone(),
                pid: process.pid,
                exit_status: exited.code,
                exited_at: Some(exited.at.into()).into(),
                ..Default::default()
            });
        }
        Ok((process.pid, exited))
    }

    fn with_exec<T>(&self, exec_id: &str, read: impl FnOnce(&Exec) -> T) -> Result<T> {
        let missing = || Error::NotFound(format!("task {} has no process {exec_id}", self.id));
        Ok(lock(&self.execs).get(exec_id).map(read).ok_or_else(missing)?)
    }
}
