//! The client of the guest's agent.
//!
//! A call is sent when it is first polled, and the agent works in order, so calls that are joined
//! (`tokio::try_join!(biased; ...)`) share one round trip. Any call may be dropped. None has a
//! deadline of its own, and all fail once the connection has ended.

mod connection;
mod process;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use tiffin_proto::guest::{Answer, Command, Container, Identity, Layer, Node, Request, VERSION, oci};
use tokio::net::UnixStream;

use self::connection::Connection;
pub use self::process::{Finished, Handle, Process};

/// The guest's clock lags by at most the round trip that set it.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
const CLOCK_ATTEMPTS: usize = 4;

#[derive(Clone)]
pub struct Agent(Arc<Connection>);

impl Agent {
    pub fn new(stream: UnixStream) -> Self {
        Self(Arc::new(Connection::new(stream)))
    }

    pub async fn ping(&self) -> Result<()> {
        check_version(self.call(Request::Ping).await?)
    }

    /// Returns once every container stands still. Until [`Self::resume_workload`], which has to follow
    /// even a failure, other calls wait on the host, so that a freeze finds the connection silent.
    pub async fn stop_workload(&self) -> Result<()> {
        self.order(Request::StopWorkload).await
    }

    pub async fn resume_workload(&self) -> Result<()> {
        self.order(Request::ResumeWorkload).await
    }

    /// The thaw barrier. Each inherited container is held until its own [`Self::start`].
    pub async fn become_pod(&self, identity: Identity) -> Result<()> {
        let entropy = crate::random::<32>().context("cannot draw entropy for the guest")?.into();
        let mut sent = Instant::now();
        check_version(self.call(Request::BecomePod { identity, entropy, now: SystemTime::now() }).await?)?;
        for _ in 0..CLOCK_ATTEMPTS {
            if sent.elapsed() <= CLOCK_TOLERANCE {
                break;
            }
            sent = Instant::now();
            self.set_clock().await?;
        }
        Ok(())
    }

    pub async fn set_clock(&self) -> Result<()> {
        self.order(Request::SetClock(SystemTime::now())).await
    }

    pub async fn slew_clock(&self, microseconds: i64) -> Result<()> {
        self.order(Request::SlewClock(microseconds)).await
    }

    /// The guest's network and IPC namespaces are the pod's, so these hold for all its containers.
    pub async fn set_sysctls(&self, sysctls: BTreeMap<String, String>) -> Result<()> {
        self.order(Request::SetSysctls(sysctls)).await
    }

    pub async fn limit_processes(&self, limit: Option<u64>) -> Result<()> {
        self.order(Request::LimitProcesses(limit)).await
    }

    pub(crate) async fn grow(&self, memory: Range<u64>, vcpus: u8) -> Result<()> {
        self.order(Request::Grow { memory, vcpus }).await
    }

    pub(crate) async fn add_volume(&self, place: Layer) -> Result<(u32, u32)> {
        match self.call(Request::AddVolume(place)).await? {
            Answer::Device { major, minor } => Ok((major, minor)),
            _ => bail!("the guest's agent did not answer with a device"),
        }
    }

    /// Prepares a container and runs nothing. The top layer comes first.
    pub async fn create(&self, container: Container, layers: Vec<Layer>) -> Result<()> {
        self.order(Request::Create { container: container.into(), layers }).await
    }

    /// Gives the inherited container of this name these mounts, limits and environment for new processes.
    pub async fn adopt(&self, container: Container) -> Result<()> {
        self.order(Request::Adopt(container.into())).await
    }

    /// Runs a created container, or releases an adopted one. If that had ended, its exit is the only output.
    pub async fn start(&self, container: &str, stdin: bool) -> Result<Process> {
        Process::launch(&self.0, Request::Start { container: container.into(), stdin }).await
    }

    /// Returns once the program runs. Its output and exit follow without another request.
    pub async fn exec(&self, container: &str, command: Command, stdin: bool) -> Result<Process> {
        Process::launch(&self.0, Request::Exec { container: container.into(), command, stdin }).await
    }

    /// A TCP connection to the guest's loopback, whose two directions are the input and the output.
    pub async fn connect(&self, port: u16) -> Result<Process> {
        Process::launch(&self.0, Request::Connect { port }).await
    }

    /// Runs a command to its end, as the container's user and with its environment.
    pub async fn run(&self, container: &str, args: &[&str]) -> Result<Finished> {
        let command = Command::Args(args.iter().map(|&arg| arg.into()).collect());
        self.exec(container, command, false).await?.finish().await
    }

    /// Signals the container's first process, or all. It is no error if none runs.
    pub async fn kill(&self, container: &str, signal: i32, all: bool) -> Result<()> {
        self.order(Request::Kill { container: container.into(), signal, all }).await
    }

    /// Kills what still runs, held or not, and frees the name. It is no error if there is no such container.
    pub async fn delete(&self, container: &str) -> Result<()> {
        self.order(Request::Delete { container: container.into() }).await
    }

    pub async fn set_resources(&self, container: &str, resources: oci::LinuxResources) -> Result<()> {
        self.order(Request::SetResources { container: container.into(), resources: resources.into() }).await
    }

    /// Those of these cgroup v2 files that exist, by name. They can be read until the container is deleted.
    pub async fn read_cgroup(&self, container: &str, files: &[&str]) -> Result<BTreeMap<String, String>> {
        let files = files.iter().map(|&file| file.into()).collect();
        match self.call(Request::ReadCgroup { container: container.into(), files }).await? {
            Answer::Files(files) => Ok(files),
            _ => bail!("the guest's agent did not answer with cgroup files"),
        }
    }

    pub async fn update_mirror(&self, container: &str, destination: &Path, node: Node) -> Result<()> {
        self.order(Request::UpdateMirror { container: container.into(), destination: destination.into(), node }).await
    }

    /// The last 16 KiB of a mirrored file, such as the termination log.
    pub async fn read_mirror(&self, container: &str, destination: &Path) -> Result<Vec<u8>> {
        match self.call(Request::ReadMirror { container: container.into(), destination: destination.into() }).await? {
            Answer::Bytes(bytes) => Ok(bytes),
            _ => bail!("the guest's agent did not answer with the contents of {}", destination.display()),
        }
    }

    async fn call(&self, request: Request) -> Result<Answer> {
        self.0.open(request)?.answer().await
    }

    async fn order(&self, request: Request) -> Result<()> {
        self.call(request).await.map(drop)
    }
}

fn check_version(answer: Answer) -> Result<()> {
    let Answer::Version(version) = answer else { bail!("the guest's agent did not name its version") };
    ensure!(version == VERSION, "the guest's agent speaks version {version} of the protocol, and this host {VERSION}");
    Ok(())
}
