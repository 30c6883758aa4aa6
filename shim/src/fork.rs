//! The source's end of a fork or a snapshot: it freezes its VM for whoever asks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tiffin_proto::channel::{Channel, Listener, Reply};
use tiffin_proto::shim::{Bequest, Choice, DEADLINE, Inheritance, Request};
use tiffin_proto::{Fd, inheritance};
use tiffin_vm::{Frozen, Insistence};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::pod::Pod;

/// The most that wait for one freeze.
const QUEUE: usize = 256;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);

struct Heir {
    channel: Channel,
    request: Request,
    inheritance: Inheritance,
}

struct Instant {
    frozen: Frozen,
    /// The state of the file server.
    files: Option<Fd>,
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
            let mut heirs = Vec::new();
            for (channel, request) in [first].into_iter().chain(std::iter::from_fn(|| waiting.try_recv().ok())) {
                match consent(pod, &request) {
                    Ok(inheritance) => heirs.push(Heir { channel, request, inheritance }),
                    Err(error) => reply(&channel, Err(&error)).await,
                }
            }
            if !heirs.is_empty() {
                let instant = freeze(pod, &heirs).await;
                drop(quiet);
                hand_out(instant, heirs).await;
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
fn consent(pod: &Pod, request: &Request) -> Result<Inheritance> {
    match request {
        // The daemon has looked this pod up, and has seen its annotations as they are now.
        Request::Fork { uid: Some(uid), .. } | Request::Snapshot { uid, .. } => {
            ensure!(*uid == pod.sandbox.pod.uid, "another pod of that name still runs in its place")
        }
        Request::Fork { uid: None, .. } => ensure!(pod.forkable, "it is annotated tiffin.dev/forkable: \"false\""),
    }
    ensure!(!pod.is_stopping(), "it is stopping");
    let bequeath =
        |choice| anyhow::Ok(Inheritance { volumes: pod.shares().volumes(), ..pod.roster().bequeath(choice)? });
    match request {
        Request::Snapshot { containers, .. } => bequeath(containers),
        Request::Fork { containers, share_volumes, .. } => {
            let inheritance = bequeath(&Choice::Declared)?;
            inheritance::check(&inheritance, containers.as_deref(), share_volumes).map(|()| inheritance)
        }
    }
}

async fn freeze(pod: &Pod, heirs: &[Heir]) -> Result<Instant> {
    if let Some(limit) = &pod.memory_limit {
        limit.allow_for_freeze().await?;
    }
    let insistence = if heirs.iter().any(Heir::insists) { Insistence::Forensic } else { Insistence::Polite };
    let (vm, shares) = (pod.vm(), pod.shares());
    let frozen = vm.freeze_with(insistence, async move { shares.save().await });
    let (frozen, files) = frozen.await.context("its VM did not freeze")?;
    let (source, clones) = (&pod.sandbox.pod, heirs.len());
    log::info!("pod {}/{} paused for {:.1?} to give {clones} clone(s)", source.namespace, source.name, frozen.pause());
    Ok(Instant { frozen, files })
}

/// The last takes the frozen state itself.
async fn hand_out(mut instant: Result<Instant>, mut heirs: Vec<Heir>) {
    let last = heirs.pop();
    for heir in heirs {
        match &mut instant {
            Ok(Instant { frozen, files }) => {
                heir.give(frozen.copy().await.map(|frozen| Instant { frozen, files: files.clone() })).await
            }
            Err(error) => reply(&heir.channel, Err(error)).await,
        }
    }
    if let Some(heir) = last {
        heir.give(instant).await;
    }
}

impl Heir {
    fn insists(&self) -> bool {
        matches!(self.request, Request::Snapshot { containers: Choice::Running, .. })
    }

    async fn give(self, instant: Result<Instant>) {
        let instant = instant.and_then(|instant| {
            ensure!(instant.frozen.is_quiet() || self.insists(), "the guest cannot stop its containers");
            Ok(instant)
        });
        let Self { channel, request, inheritance } = self;
        let bequest = instant.map(|it| Bequest { machine: it.frozen.into_machine(), inheritance, files: it.files });
        reply(&channel, bequest.as_ref()).await;
        if let Request::Snapshot { .. } = request {
            tokio::spawn(async move { channel.receive::<()>().await });
        }
    }
}

/// If the asker has gone, dropping the answer ends its frozen state.
async fn reply(channel: &Channel, answer: Result<&Bequest, &anyhow::Error>) {
    if let Err(error) = channel.send(&answer.map_err(|error| format!("{error:#}"))).await {
        log::warn!("cannot answer a fork request: {error}");
        let _ = channel.send(&Reply::<()>::Err(format!("its shim cannot send the answer: {error}"))).await;
    }
}
