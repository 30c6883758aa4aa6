//! Does what this node's Snapshot resources ask for, and keeps their status true.

mod collect;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tiffin_api::Snapshot;
use tiffin_api::snapshot::{Contents, Found, Phase, Source};
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::{self, Bequest, Choice};
use tokio::time::{sleep, timeout};

pub use self::collect::collect;
use crate::Node;

const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
const CONFLICTS: usize = 5;

pub async fn follow(node: &Arc<Node>) {
    let mut changes = node.cluster.changes();
    loop {
        for resource in node.cluster.cached_snapshots().into_iter().filter(|it| needs_work(it, &node.name)) {
            let Some(claim) = node.snapshots.claims.claim(&id(&resource)) else { continue };
            let node = node.clone();
            tokio::spawn(async move {
                if let Err(error) = reconcile(&node, &resource).await {
                    eprintln!("Snapshot {}/{}: {error:#}", namespace(&resource), resource.name_any());
                    sleep(LOOK_AGAIN_AFTER).await;
                }
                drop(claim);
            });
        }
        let _ = timeout(LOOK_AGAIN_AFTER, changes.changed()).await;
    }
}

fn needs_work(resource: &Snapshot, node: &String) -> bool {
    let is_here = resource.status.as_ref().is_some_and(|status| status.nodes.contains(node));
    let is_due = match (resource.phase().0, &resource.spec.source) {
        // Its shim asks again for as long as it is there.
        (Phase::Writing, Source::Suspended(_)) => {
            !found(resource).is_some_and(|found| shim::is_present(&namespace(resource), &found.pod))
        }
        (Phase::Writing, _) | (Phase::Pending, Source::Pod(_) | Source::Sandbox(_)) => true,
        _ => false,
    };
    is_here && (is_due || is_deleted(resource))
}

/// The resource may be out of date. Then no change to its status takes effect.
async fn reconcile(node: &Node, resource: &Snapshot) -> Result<()> {
    let (namespace, id) = (namespace(resource), id(resource));
    if is_deleted(resource) {
        node.snapshots.remove(&namespace, &id).await?;
        return advance(node, resource, json!({"nodes": []})).await.map(drop);
    }
    if resource.phase().0 == Phase::Writing {
        let cause = match resource.is_suspended_state() {
            true => "its pod ended before it was written",
            false => "tiffin-node stopped while it was being written",
        };
        let written = node.snapshots.get(&namespace, &id).await.and_then(|written| written.context(cause));
        return conclude(node, resource, &written).await;
    }
    let found = found(resource).context("it has no source")?.clone();
    let pod = PodRef { namespace, name: found.pod, uid: found.uid };
    let take = async {
        let spec = node.cluster.pod(&pod).await?.context("it is gone")?;
        let snapshot = node.snapshots.take(&id, &pod, Some(&spec), Choice::Declared, true).await?;
        if let Err(error) = node.ledger.update(&pod.uid, |record| record.parent = Some(resource.name_any())) {
            eprintln!("{error:#}");
        }
        anyhow::Ok(snapshot)
    };
    let take = async { take.await.with_context(|| format!("cannot take a snapshot of pod {:?}", pod.name)) };
    write(node, resource, node.ledger.parent(&pod.uid), take).await
}

/// Takes a pending Snapshot through `work` to its end. Its deletion cancels that.
pub(super) async fn write(
    node: &Node,
    resource: &Snapshot,
    parent: Option<String>,
    work: impl Future<Output = Result<tiffin_store::Snapshot>>,
) -> Result<()> {
    ensure!(resource.phase().0 == Phase::Pending, "it has been written before");
    let conditions = Phase::Writing.conditions(format!("node {} is writing it", node.name));
    let resource = advance(node, resource, json!({"conditions": conditions, "parent": parent})).await?;
    let written = unless_deleted(node, &resource, work).await;
    conclude(node, &resource, &written).await.and(written.map(drop))
}

/// One attempt of a shim's. After a failure the Snapshot stays in the phase `Writing`, and shows the cause.
pub async fn write_suspended(
    node: &Node,
    resource: &Snapshot,
    pod: &PodRef,
    spec: Option<&Pod>,
    bequest: Bequest,
    taken_at: SystemTime,
) -> Result<()> {
    if resource.phase().0 == Phase::Stored || is_deleted(resource) {
        return Ok(());
    }
    let (snapshots, id) = (&node.snapshots, id(resource));
    let _claim = snapshots.claims.claim(&id).context("an earlier attempt is still under way")?;
    let source = Found { pod: pod.name.clone(), uid: pod.uid.clone(), node: node.name.clone() };
    let conditions = Phase::Writing.conditions(format!("node {} is writing it", node.name));
    let begun = json!({"conditions": conditions, "source": source, "nodes": [node.name], "parent": node.ledger.parent(&pod.uid)});
    let resource = advance(node, resource, begun).await?;
    let write = async {
        match snapshots.get(&pod.namespace, &id).await? {
            Some(written) => Ok(written),
            None => snapshots.write(&id, pod, spec, bequest, taken_at).await.map(|(written, _)| written),
        }
    };
    match unless_deleted(node, &resource, write).await {
        Ok(written) => {
            snapshots.remember(&pod.namespace, &written);
            conclude(node, &resource, &Ok(written)).await
        }
        Err(error) => {
            let conditions = Phase::Writing.conditions(format!("it is tried again: {error:#}"));
            advance(node, &resource, json!({"conditions": conditions})).await.and(Err(error))
        }
    }
}

async fn unless_deleted<T>(node: &Node, resource: &Snapshot, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        written = work => written,
        () = deletion(node, resource) => Err(anyhow!("it was deleted while it was being written")),
    }
}

async fn conclude(node: &Node, resource: &Snapshot, written: &Result<tiffin_store::Snapshot>) -> Result<()> {
    let (phase, kind, message, mut status) = match written {
        Ok(snapshot) => {
            let description = snapshot.description();
            let contents = Contents {
                size: Some(snapshot.size()),
                stored_bytes: Some(snapshot.added_bytes()),
                parent: resource.status.as_ref().and_then(|status| status.contents.parent.clone()),
                volumes_left_out: description.inheritance.volumes.keys().cloned().collect(),
                digest: Some(snapshot.digest()),
                template: description.template.as_deref().map(serde_json::from_str).transpose()?,
            };
            (Phase::Stored, "Normal", format!("it is stored on node {}", node.name), json!(contents))
        }
        Err(error) => (Phase::Failed, "Warning", format!("{error:#}"), json!({})),
    };
    status["conditions"] = json!(phase.conditions(&message));
    advance(node, resource, status).await?;
    node.cluster.announce(resource.object_ref(&()), kind, format!("{phase:?}"), message);
    Ok(())
}

/// Changes the status, unless the Snapshot has left the phase that it was seen in.
pub async fn advance(node: &Node, seen: &Snapshot, status: Value) -> Result<Snapshot> {
    let is_conflict =
        |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409);
    let mut patched = node.cluster.patch_status(seen, &status).await;
    for _ in 0..CONFLICTS {
        if !patched.as_ref().is_err_and(is_conflict) {
            break;
        }
        let now = node.cluster.fetch_snapshot(&namespace(seen), &seen.name_any()).await?;
        ensure!((id(&now), now.phase().0) == (id(seen), seen.phase().0), "it has moved on");
        patched = node.cluster.patch_status(&now, &status).await;
    }
    patched.context("cannot update its status")
}

async fn deletion(node: &Node, resource: &Snapshot) {
    let mut changes = node.cluster.changes();
    let cached = || node.cluster.cached_snapshot(&namespace(resource), &resource.name_any());
    while !cached().is_some_and(|now| id(&now) == id(resource) && is_deleted(&now)) {
        // The sender lives as long as the node.
        let _ = changes.changed().await;
    }
}

fn found(resource: &Snapshot) -> Option<&Found> {
    resource.status.as_ref()?.source.as_ref()
}

fn id(resource: &Snapshot) -> String {
    resource.uid().unwrap_or_default()
}

fn namespace(resource: &Snapshot) -> String {
    resource.namespace().unwrap_or_default()
}

fn is_deleted(resource: &Snapshot) -> bool {
    resource.metadata.deletion_timestamp.is_some()
}
