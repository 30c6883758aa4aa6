//! Calls to the node's daemon. Only starting or resizing a pod or a container needs it, and snapshots.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tiffin_proto::channel::{Channel, Reply};
use tiffin_proto::monitor::{Layer, Size};
use tiffin_proto::node::{Admission, Pod, PodRef, Receipt, Request, SOCKET, Settings};
use tokio::time::{Instant, sleep, timeout};

/// How long the daemon may take to come back from a restart.
const RESTART: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const WATCH_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// A call may have to boot a template.
const DEADLINE: Duration = Duration::from_secs(600);

pub async fn admit(pod: Pod) -> Result<Admission> {
    call(Request::Admit(pod)).await
}

pub async fn started(pod: PodRef, size: Size, receipt: Receipt) -> Result<()> {
    call(Request::Started { pod, size, receipt }).await
}

pub async fn resize(pod: PodRef, millicpus: u64, memory: u64) -> Result<Size> {
    call(Request::Resize { pod, millicpus, memory }).await
}

/// A conversion takes as long as it takes.
pub async fn layers(directories: Vec<PathBuf>) -> Result<Vec<Layer>> {
    call_patiently(Request::Layers(directories)).await
}

/// What is wrong with the snapshot that a VM runs from. Without the daemon, the pager still keeps damage from the guest.
pub async fn damage(snapshot: Option<String>) -> Option<anyhow::Error> {
    call_patiently::<Option<String>>(Request::Verify { id: snapshot? }).await.ok()?.map(anyhow::Error::msg)
}

/// Gives each change of a pod's settings. While the daemon is away, there is none.
pub struct SettingsWatch {
    pod: PodRef,
    channel: Option<Channel>,
}

impl SettingsWatch {
    pub fn new(pod: PodRef) -> Self {
        Self { pod, channel: None }
    }

    pub async fn next(&mut self) -> Settings {
        loop {
            match self.receive().await {
                Ok(settings) => return settings,
                Err(error) => log::debug!("cannot watch the pod's settings: {error:#}"),
            }
            sleep(WATCH_AGAIN_AFTER).await;
        }
    }

    async fn receive(&mut self) -> Result<Settings> {
        let channel = match self.channel.take() {
            Some(channel) => channel,
            None => ask(&Request::Watch { pod: self.pod.clone() }).await?,
        };
        let settings = channel.receive::<Reply<Settings>>().await?.map_err(anyhow::Error::msg)?;
        self.channel = Some(channel);
        Ok(settings)
    }
}

/// Puts an event on the pod, without holding up the caller.
pub fn warn(pod: PodRef, reason: &str, message: String) {
    log::warn!("pod {}/{}: {message}", pod.namespace, pod.name);
    let request = Request::Warn { pod, reason: reason.into(), message };
    tokio::spawn(async { call::<()>(request).await.inspect_err(|error| log::warn!("lost an event: {error:#}")) });
}

/// For a request that must not be repeated, since it uses up a stream. Dropping the call cancels it.
pub async fn call_once(request: Request) -> Result<()> {
    let channel = ask(&request).await.context(format!("tiffin-node is not running on this node ({SOCKET})"))?;
    drop(request);
    channel.receive::<Reply<()>>().await.context("tiffin-node has stopped")?.map_err(anyhow::Error::msg)
}

async fn ask(request: &Request) -> io::Result<Channel> {
    let channel = Channel::connect(Path::new(SOCKET))?;
    channel.send(request).await?;
    Ok(channel)
}

pub async fn call<T: DeserializeOwned>(request: Request) -> Result<T> {
    timeout(DEADLINE, call_patiently(request)).await.context("tiffin-node does not answer")?
}

/// Every request may be repeated, so one that a restart cut off is sent again.
async fn call_patiently<T: DeserializeOwned>(request: Request) -> Result<T> {
    let mut give_up = Instant::now() + RESTART;
    loop {
        let asked = Instant::now();
        let error = match async { ask(&request).await?.receive::<Reply<T>>().await }.await {
            Ok(reply) => return reply.map_err(anyhow::Error::msg),
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(error).context("tiffin-node's answer"),
            Err(error) => error,
        };
        // The time that the daemon spent on the request is no part of its absence.
        give_up += asked.elapsed();
        if Instant::now() >= give_up {
            return Err(error).context(format!("tiffin-node is not running on this node ({SOCKET})"));
        }
        sleep(RETRY_AFTER).await;
    }
}
