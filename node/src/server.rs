//! Answers shims and the CRI proxy.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use serde::Serialize;
use tiffin_proto::channel::{Channel, Listener, Reply};
use tiffin_proto::node::Request;

use crate::size::Demand;
use crate::{Node, admission, sandboxes, settings, snapshots};

pub async fn serve(listener: Listener, node: &Arc<Node>) {
    loop {
        match listener.accept().await {
            Ok(channel) => {
                let node = node.clone();
                tokio::spawn(async move { converse(&channel, &node).await });
            }
            Err(error) => {
                eprintln!("cannot accept a shim: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Ends when the shim has gone.
async fn converse(shim: &Channel, node: &Node) -> io::Result<()> {
    loop {
        match shim.receive().await {
            Ok(Request::Admit(pod)) => reply(shim, admission::admit(node, &pod).await).await,
            Ok(Request::Resize { pod, millicpus, memory }) => {
                reply(shim, admission::resize(node, &pod, Demand::of_limits(millicpus, memory)).await).await
            }
            Ok(Request::Started { pod, size, receipt }) => {
                reply(shim, admission::started(node, &pod, size, receipt).await).await
            }
            Ok(Request::Layers(paths)) => {
                reply(shim, try_join_all(paths.iter().map(|path| node.layers.get(path))).await).await
            }
            Ok(Request::Warn { pod, reason, message }) => {
                node.cluster.warn(&pod, reason, message);
                reply(shim, Ok(())).await
            }
            Ok(Request::Watch { pod }) => return settings::watch(&node.cluster, &pod, shim).await,
            Ok(Request::Open { pod, snapshot }) => reply(shim, admission::reset(node, &pod, snapshot).await).await,
            Ok(Request::Stopping(tenant)) => reply(shim, sandboxes::keeps_state(node, &tenant).await).await,
            Ok(Request::Suspend { tenant, bequest, taken_at }) => {
                reply(shim, sandboxes::suspend(node, &tenant, *bequest, taken_at).await).await
            }
            Ok(Request::Verify { id }) => {
                reply(shim, Ok(node.snapshots.mounts.verify(&id).await.err().map(|damage| damage.to_string()))).await
            }
            Ok(Request::Export { pod, snapshot, archive }) => {
                reply(shim, while_awaited(shim, snapshots::export(node, &pod, &snapshot, archive)).await).await
            }
            // It ends with its stream.
            Ok(Request::Import { pod, snapshot, archive }) => {
                reply(shim, snapshots::import(node, &pod, &snapshot, archive).await).await
            }
            Ok(Request::Checkpoint { pod, containers, archive }) => {
                reply(shim, while_awaited(shim, snapshots::checkpoint(node, &pod, containers, archive)).await).await
            }
            Ok(Request::Expect { pod, archive }) => {
                match while_awaited(shim, snapshots::expect(node, &pod, archive)).await {
                    Ok(_expected) => return reply(shim, Ok(())).await.and(shim.receive().await),
                    Err(error) => reply::<()>(shim, Err(error)).await,
                }
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                reply::<()>(shim, Err(anyhow::anyhow!("tiffin-node does not know this request: {error}"))).await
            }
            Err(error) => Err(error),
        }?;
    }
}

/// Drops the work when the asker goes.
async fn while_awaited<T>(asker: &Channel, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        result = work => result,
        _ = asker.receive::<()>() => bail!("its caller has given up"),
    }
}

async fn reply<T: Serialize>(shim: &Channel, result: Result<T>) -> io::Result<()> {
    let reply = result.map_err(|error| format!("{error:#}")).inspect_err(|error| eprintln!("refused: {error}"));
    match shim.send(&reply).await {
        Err(error) => shim.send(&Reply::<()>::Err(format!("tiffin-node cannot send its answer: {error}"))).await,
        sent => sent,
    }
}
