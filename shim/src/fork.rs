//! Both ends of a fork: a clone's shim asks, and the source's freezes its VM.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tiffin_proto::Fd;
use tiffin_proto::channel::{Channel, Listener, Reply};
use tiffin_proto::shim::{DIRECTORY, Forked, Inheritance, Request};
use tiffin_vm::Frozen;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::directory::socket_of;
use crate::pod::Pod;

/// Within the two minutes that the kubelet gives a sandbox.
const DEADLINE: Duration = Duration::from_secs(100);
/// The most clones that wait for one freeze.
const QUEUE: usize = 256;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub async fn request(namespace: &str, source: &str, request: Request) -> Result<(Frozen, Inheritance, Option<Fd>)> {
    let ask = async {
        let mut channel = match Channel::connect(&socket_of(Path::new(DIRECTORY), namespace, source)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                bail!("it is not running under tiffin on this node")
            }
            connected => connected?,
        };
        let Forked { parcel, inheritance, files } =
            timeout(DEADLINE, channel.call(&request)).await.context("its shim does not answer")??;
        anyhow::Ok((Frozen::from_parcel(parcel)?, inheritance, files))
    };
    ask.await.with_context(|| format!("cannot fork pod {source:?}"))
}

/// Never ends. Requests that arrive during one freeze share the next.
pub async fn serve(pod: &Arc<Pod>, listener: Listener) {
    let (queue, mut waiting) = mpsc::channel(QUEUE);
    let accept = async {
        loop {
            match listener.accept().await {
                Ok(channel) => drop(tokio::spawn(enqueue(channel, queue.clone()))),
                Err(error) => {
                    log::warn!("cannot accept a fork request: {error}");
                    sleep(ACCEPT_AGAIN_AFTER).await;
                }
            }
        }
    };
    let answer = async {
        while let Some(first) = waiting.recv().await {
            let quiet = pod.gate.write().await;
            let mut clones = Vec::new();
            for (channel, request) in [first].into_iter().chain(std::iter::from_fn(|| waiting.try_recv().ok())) {
                match consent(pod, request) {
                    Ok(inheritance) => clones.push((channel, inheritance)),
                    Err(error) => reply(&channel, Err(&error)).await,
                }
            }
            if !clones.is_empty() {
                let frozen = freeze(pod, clones.len()).await;
                drop(quiet);
                hand_out(frozen, clones).await;
            }
        }
    };
    tokio::join!(accept, answer);
}

async fn enqueue(channel: Channel, queue: mpsc::Sender<(Channel, Request)>) {
    match timeout(DEADLINE, channel.receive()).await {
        Ok(Ok(request)) => drop(queue.send((channel, request)).await),
        Ok(Err(error)) => reply(&channel, Err(&error.into())).await,
        Err(_) => {}
    }
}

/// Every refusal comes before the freeze, so that it costs the source nothing.
fn consent(pod: &Pod, Request::Fork { uid, containers, share_volumes }: Request) -> Result<Inheritance> {
    match uid {
        // The daemon has looked this pod up, and has seen its annotations as they are now.
        Some(uid) => {
            ensure!(uid == pod.sandbox.pod.uid, "another pod of that name still runs in its place")
        }
        None => ensure!(pod.forkable, "it is annotated tiffin.dev/forkable: \"false\""),
    }
    ensure!(!pod.is_stopping(), "it is stopping");
    pod.shares.check_fork(&share_volumes)?;
    pod.roster().bequeath(containers.as_deref())
}

/// With the state of the file server.
async fn freeze(pod: &Arc<Pod>, clones: usize) -> Result<(Frozen, Option<Fd>)> {
    if let Some(limit) = &pod.memory_limit {
        limit.allow_for_freeze().await?;
    }
    let owner = pod.clone();
    let frozen = pod.vm.freeze_with(async move { owner.shares.save().await });
    let (frozen, files) = frozen.await.context("its VM did not freeze")?;
    let source = &pod.sandbox.pod;
    log::info!("pod {}/{} paused for {:.1?} to give {clones} clone(s)", source.namespace, source.name, frozen.pause());
    Ok((frozen, files))
}

/// The last clone takes the frozen state itself.
async fn hand_out(mut frozen: Result<(Frozen, Option<Fd>)>, mut clones: Vec<(Channel, Inheritance)>) {
    let last = clones.pop();
    for (channel, inheritance) in clones {
        match &mut frozen {
            Ok((frozen, files)) => {
                give(&channel, frozen.copy().await.map(|copy| (copy, files.clone())), inheritance).await
            }
            Err(error) => reply(&channel, Err(error)).await,
        }
    }
    if let Some((channel, inheritance)) = last {
        give(&channel, frozen, inheritance).await;
    }
}

async fn give(channel: &Channel, frozen: Result<(Frozen, Option<Fd>)>, inheritance: Inheritance) {
    let forked = frozen.map(|(frozen, files)| Forked { parcel: frozen.into_parcel(), inheritance, files });
    reply(channel, forked.as_ref()).await;
}

/// If the clone has gone, dropping the answer ends its frozen state.
async fn reply(channel: &Channel, answer: Result<&Forked, &anyhow::Error>) {
    if let Err(error) = channel.send(&answer.map_err(|error| format!("{error:#}"))).await {
        log::warn!("cannot answer a fork request: {error}");
        let _ = channel.send(&Reply::<()>::Err(format!("its shim cannot send the answer: {error}"))).await;
    }
}
