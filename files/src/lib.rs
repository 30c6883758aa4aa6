//! Serves directories and files of the host to one guest, from a jailed process of its own.
//!
//! The monitor relays the guest's virtio-fs requests over a stream socket. Each request and each reply is a
//! little-endian `u32` length and that many bytes of FUSE. Every request is answered, in order, if only by a length
//! of zero. Each share is an entry of the file system's read-only root.

#[doc(hidden)]
pub mod control;
mod mounts;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tiffin_proto::Fd;
use tiffin_proto::channel::{Channel, Reply, watch};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::control::{Call, Request};
use crate::mounts::Attached;
pub use crate::mounts::has_submounts;

/// Far longer than any request takes, unless a volume hangs.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReadOnly {
    #[default]
    No,
    /// The mounts below the source stay as they are.
    Top,
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    pub read_only: ReadOnly,
    /// Whether mounts that the host makes below the source later on appear in the share.
    pub follows_host_mounts: bool,
}

/// The server's process ends when this is dropped, or when its owner dies. Its mounts go with it.
pub struct Server {
    control: Channel,
    pidfd: AsyncFd<OwnedFd>,
    /// The shares that follow the host's mounts.
    attached: Mutex<HashMap<String, Attached>>,
}

impl Server {
    /// A server that starts from an `inherited` state has no shares. As each arrives under its old name, the files
    /// that the guest knows in it are found again by their paths.
    pub async fn start(program: &Path, socket: Fd, cgroup: Option<&Path>, inherited: Option<Fd>) -> Result<Self> {
        let (control, far) = Channel::pair()?;
        let child = Command::new(program)
            .env_clear()
            .stdin(far.into_inner::<OwnedFd>()?)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).context("the file server has gone")?;
        let server = Self { control, pidfd: watch(pidfd_open(pid, PidfdFlags::empty())?)?, attached: Mutex::default() };
        if let Some(cgroup) = cgroup {
            let moved = tokio::fs::write(cgroup.join("cgroup.procs"), pid.as_raw_pid().to_string()).await;
            moved.with_context(|| format!("cannot move the file server to the cgroup {}", cgroup.display()))?;
        }
        // Only now, since the process id is ours until the child is reaped.
        tokio::spawn(log_last_words(child));
        server.call(Request::Start { socket, inherited }).await.context("cannot start the file server")?;
        Ok(server)
    }

    /// Serves a directory or a regular file as `name`, in place of any earlier share of that name.
    pub async fn share(&self, name: &str, source: &Path, options: Options) -> Result<()> {
        let share = async {
            let mut attached = self.attached.lock().await;
            let root = mounts::copy(source, options).await?;
            let process = || self.pidfd.get_ref().try_clone();
            let new = if options.follows_host_mounts { Some(Attached::new(process()?, &root).await?) } else { None };
            self.call(Request::Share { name: name.into(), root, read_only: options.read_only == ReadOnly::All })
                .await?;
            let old = attached.remove(name);
            attached.extend(new.map(|new| (name.into(), new)));
            if let Some(old) = old {
                old.detach(process()?).await?;
            }
            anyhow::Ok(())
        };
        share.await.with_context(|| format!("cannot share {source:?} with the guest"))
    }

    /// What the guest knows of the shares, as a sealed file that any number of servers can inherit.
    pub async fn save(&self) -> Result<Fd> {
        let file = Fd::new(memfd_create("tiffin-files", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        self.call(Request::Save { file: file.clone() }).await.context("cannot save the file server's state")?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        Ok(file)
    }

    /// The server also ends by itself when the other end of its socket is closed.
    pub async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }

    async fn call(&self, request: Request) -> Result<()> {
        let (answers, answer) = Channel::pair()?;
        let exchange = async {
            self.control.send(&Call { request, answer }).await?;
            answers.receive::<Reply<()>>().await
        };
        let reply = timeout(PATIENCE, exchange).await.context("the file server does not answer")?;
        reply.context("the file server has gone")?.map_err(|error| anyhow!(error))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Fails only if it has gone already.
        let _ = pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
    }
}

async fn log_last_words(child: Child) {
    if let Ok(end) = child.wait_with_output().await
        && !end.status.success()
        && end.status.signal() != Some(libc::SIGKILL)
    {
        log::warn!("the file server has ended with {}: {:?}", end.status, String::from_utf8_lossy(&end.stderr));
    }
}
