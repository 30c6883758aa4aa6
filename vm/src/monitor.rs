//! A monitor process, running or frozen. It may be hostile, and it is seldom our child.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tiffin_proto::Fd;
use tiffin_proto::channel::{Channel, Reply, watch};
use tiffin_proto::monitor::Request;
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

use crate::{Cgroup, Install};

/// Far longer than any request takes, unless the node's disk hangs.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Process {
    pub pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
}

/// Dropping it ends the monitor.
pub struct Control {
    channel: Channel,
    /// Requests that were given up on. Their answers come before the next one's.
    unanswered: usize,
}

pub async fn spawn(install: &Install) -> Result<(Process, Control)> {
    let (channel, far) = Channel::pair()?;
    let mut child = tokio::process::Command::new(&install.monitor)
        .env_clear()
        .stdin(far.into_inner::<OwnedFd>()?)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {}", install.monitor.display()))?;
    match greet(channel).await {
        Ok(monitor) => {
            tokio::spawn(async move { child.wait().await });
            Ok(monitor)
        }
        Err(error) => {
            let _ = child.start_kill();
            Err(error.context(String::from_utf8_lossy(&child.wait_with_output().await?.stderr).trim().to_owned()))
        }
    }
}

/// Awaits the first message of the process that holds the channel's far end.
pub async fn greet(channel: Channel) -> Result<(Process, Control)> {
    let greeting = timeout(PATIENCE, channel.receive_with_sender()).await;
    let ((), pid) = greeting.context("the monitor does not start")?.context("the monitor did not start")?;
    let pidfd = pidfd_open(rustix::process::Pid::from_raw(pid.as_raw()).context("no process")?, PidfdFlags::empty())?;
    Ok((Process::new(pid, pidfd)?, Control::new(channel)))
}

impl Process {
    pub fn new(pid: Pid, pidfd: OwnedFd) -> Result<Self> {
        Ok(Self { pid, pidfd: watch(pidfd)? })
    }

    pub fn into_pidfd(self) -> Fd {
        Fd::new(self.pidfd.into_inner())
    }

    pub async fn move_to(&self, cgroup: &Cgroup) -> Result<()> {
        // The number is written, not the descriptor: make sure that it still means this process.
        self.signal(Signal::CONT).context("the monitor has gone")?;
        let (cgroup, pid) = (cgroup.clone(), self.pid);
        tokio::task::spawn_blocking(move || cgroup.adopt(pid)).await?
    }

    pub async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub fn kill(&self) -> impl Future<Output = ()> {
        // Fails only if it has gone already.
        let _ = self.signal(Signal::KILL);
        self.exited()
    }

    /// Its directory in `/proc`, which never comes to mean another process.
    pub fn directory(&self) -> Result<File> {
        let directory = File::open(format!("/proc/{}", self.pid));
        self.signal(Signal::CONT).context("the monitor has gone")?;
        Ok(directory?)
    }

    fn signal(&self, signal: Signal) -> rustix::io::Result<()> {
        pidfd_send_signal(self.pidfd.get_ref(), signal)
    }
}

impl Control {
    pub fn new(channel: Channel) -> Self {
        Self { channel, unanswered: 0 }
    }

    pub fn into_fd(self) -> Fd {
        self.channel.into_fd()
    }

    pub async fn call(&mut self, request: Request) -> Result<()> {
        self.send(request).await?;
        self.answer().await
    }

    pub async fn send(&mut self, request: Request) -> Result<()> {
        let sent = timeout(PATIENCE, self.channel.send(&request)).await;
        sent.context("the monitor takes no requests")?.context("the monitor has gone")?;
        self.unanswered += 1;
        Ok(())
    }

    /// The answer to the last request.
    pub async fn answer(&mut self) -> Result<()> {
        let mut reply: Reply<()> = Ok(());
        while self.unanswered > 0 {
            let received = timeout(PATIENCE, self.channel.receive()).await;
            reply = received.context("the monitor does not answer")?.context("the monitor has gone")?;
            self.unanswered -= 1;
        }
        reply.map_err(|error| anyhow!("{}", error.escape_debug().take(1000).collect::<String>().replace("\\'", "'")))
    }
}
