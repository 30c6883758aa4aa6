//! Answers shims.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use serde::Serialize;
use tiffin_proto::channel::{Channel, Listener};
use tiffin_proto::node::Request;

use crate::size::Demand;
use crate::{Node, admission, rights};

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
            Ok(Request::Started { pod }) => reply(shim, node.ledger.mark_started(&pod.uid)).await,
            Ok(Request::Layers(paths)) => {
                reply(shim, try_join_all(paths.iter().map(|path| node.layers.get(path))).await).await
            }
            Ok(Request::Warn { pod, reason, message }) => {
                node.cluster.warn(&pod, reason, message);
                reply(shim, Ok(())).await
            }
            Ok(Request::Watch { pod }) => return rights::watch(&node.cluster, &pod, shim).await,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                reply::<()>(shim, Err(anyhow::anyhow!("tiffin-node does not know this request: {error}"))).await
            }
            Err(error) => Err(error),
        }?;
    }
}

async fn reply<T: Serialize>(shim: &Channel, result: Result<T>) -> io::Result<()> {
    shim.send(&result.map_err(|error| format!("{error:#}")).inspect_err(|error| eprintln!("refused: {error}"))).await
}
