//! Finds the snapshot that a pod names, and lends it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use tiffin_api::snapshot::Phase;
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::{Bequest, Machine};
use tiffin_store::Snapshot;
use tokio::time::{Instant, sleep};

use crate::Node;

/// How long a pod waits for a snapshot that is being written, before the kubelet has to try again.
const PATIENCE: Duration = Duration::from_secs(30);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// Up to this size it costs little to find all damage before the guest runs.
const VERIFIED_FIRST: u64 = 128 << 20;

/// The stored snapshot of this name in the pod's namespace, and with this uid if one is given.
pub async fn find(node: &Node, pod: &PodRef, name: &str, uid: Option<&str>) -> Result<Snapshot> {
    let is_meant = |resource: &tiffin_api::Snapshot| uid.is_none_or(|uid| resource.uid().as_deref() == Some(uid));
    let give_up = Instant::now() + PATIENCE;
    let resource = loop {
        let cached = node.cluster.cached_snapshot(&pod.namespace, name);
        let resource = match cached.filter(|it| it.phase().0 == Phase::Stored && is_meant(it)) {
            Some(resource) => resource,
            None => node.cluster.fetch_snapshot(&pod.namespace, name).await?,
        };
        ensure!(is_meant(&resource), "another Snapshot has taken its name");
        ensure!(resource.metadata.deletion_timestamp.is_none(), "it is being deleted");
        match resource.phase() {
            (Phase::Stored, _) => break resource,
            (Phase::Failed, cause) => bail!("it has failed: {cause}"),
            _ if Instant::now() >= give_up => bail!("it is not ready yet"),
            _ => sleep(ASK_AGAIN_AFTER).await,
        }
    };
    let status = resource.status.as_ref().context("it has no status")?;
    ensure!(
        status.nodes.contains(&node.name),
        "it is stored on {:?}, and this pod is on {:?}; place the pod with nodeName or node affinity",
        status.nodes,
        node.name
    );
    let snapshot = node.snapshots.get(&pod.namespace, &resource.uid().unwrap_or_default()).await?;
    let snapshot = snapshot.context("its data is missing from the node's disk")?;
    ensure!(status.contents.digest == Some(snapshot.digest()), "it is damaged: its manifest is another snapshot's");
    Ok(snapshot)
}

/// `reset` is the uid of a pod that runs.
pub async fn lend(node: &Node, reset: Option<&String>, snapshot: &Snapshot) -> Result<Bequest> {
    let warm = match reset {
        Some(pod_uid) => node.snapshots.warm.copy(pod_uid, snapshot.id()).await,
        None => None,
    };
    let (machine, files) = match warm {
        Some(warm) => warm,
        None => {
            let files = node.snapshots.mounts.lend(snapshot, &node.layers).await?;
            // A pod that is reset has something to lose.
            if reset.is_some() || snapshot.size() <= VERIFIED_FIRST {
                node.snapshots.mounts.verify(snapshot.id()).await?;
            }
            (Machine::Stored(files.template), files.server)
        }
    };
    Ok(Bequest { machine, inheritance: snapshot.description().inheritance.clone(), files })
}
