//! Decides how a pod starts, or why it does not.

mod applicant;
mod wishes;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tiffin_api::Start;
use tiffin_api::snapshot::Condition;
use tiffin_proto::builtin::SnapshotRef;
use tiffin_proto::monitor::Size;
use tiffin_proto::node::{self, Admission, PodRef, Receipt};

use self::applicant::Applicant;
use self::wishes::Wishes;
use crate::Node;
use crate::sandboxes::{self, Pick};
use crate::size::Demand;

/// The kubelet sets this on each of its pods, to `api` unless the pod is static.
const CONFIG_SOURCE: &str = "kubernetes.io/config.source";

pub async fn admit(node: &Node, asked: &node::Pod) -> Result<Admission> {
    let (id, annotations): (_, BTreeMap<_, _>) = (&asked.pod, asked.annotations.iter().cloned().collect());
    let config_source = annotations.get(CONFIG_SOURCE);
    let in_api = config_source.is_some_and(|source| source == "api") || node.cluster.cached(id).is_some();
    let pod = match in_api {
        true => Some(node.cluster.pod(id).await?.context("the pod is no longer in the API server")?),
        false => None,
    };
    let wishes = match &pod {
        Some(pod) => Wishes::of_pod(node, id, pod).await?,
        None => Wishes::of_sandbox(node, id, &annotations)?,
    };
    let mut receipt = Receipt::default();
    let pick = match pod.as_ref().zip(wishes.terms.settings.sandbox.as_ref()) {
        Some((pod, sandbox)) => sandboxes::pick(node, id, pod, sandbox, &wishes.annotations, &mut receipt).await?,
        None => Pick::Other(wishes.annotations.origin()),
    };
    let applicant = Applicant { node, id, pod, wishes, receipt, is_running: false };
    let admission = match (node.snapshots.expected(&id.uid), pick) {
        (Some(snapshot), _) => applicant.take_over("the checkpoint".into(), &snapshot).await.context("cannot restore"),
        (None, Pick::Own(name)) => applicant.resume(name).await,
        (None, Pick::Other(start)) => {
            check_restart(node, id, start.as_ref())?;
            applicant.start(start).await
        }
    }?;
    // Only the kubelet starts a pod again by itself.
    if in_api || config_source.is_some() {
        node.ledger.admit(&id.uid)?;
    }
    Ok(admission)
}

/// What takes a running pod back to a snapshot, or else to what a claim's annotations name.
pub async fn reset(node: &Node, id: &PodRef, snapshot: Option<SnapshotRef>) -> Result<Admission> {
    let pod = node.cluster.pod(id).await?.context("the pod is not in the API server")?;
    let wishes = Wishes::of_pod(node, id, &pod).await?;
    let origin = wishes.annotations.origin();
    let applicant = Applicant { node, id, pod: Some(pod), wishes, receipt: Receipt::default(), is_running: true };
    match snapshot {
        Some(SnapshotRef { name, uid }) => {
            let restored = applicant.restore(&name, Some(&uid)).await;
            restored.with_context(|| format!("cannot reset to snapshot {name:?}"))
        }
        None => applicant.start(Some(origin.context("its annotations name nothing to start from")?)).await,
    }
}

/// The pod's containers wait for this, so its condition comes before it is ready.
pub async fn started(node: &Node, id: &PodRef, size: Size, receipt: Receipt) -> Result<()> {
    let report = async {
        let Some(message) = &receipt.restored else { return Ok(()) };
        node.cluster.set_condition(id, Condition::new("PodRestored", true, "Restored", message)).await
    };
    tokio::try_join!(report, sandboxes::spend(node, id, &receipt))?;
    node.ledger.mark_started(&id.uid, size, receipt.parent)
}

/// The spec is read afresh, since the kubelet may have seen a resize before this daemon's watch.
pub async fn resize(node: &Node, id: &PodRef, outside_the_api: Demand) -> Result<Size> {
    let pod = match node.cluster.cached(id) {
        Some(_) => node.cluster.fetch_by_name(&id.namespace, &id.name).await?,
        None => None,
    };
    let size = match pod.as_ref().and_then(|pod| pod.spec.as_ref()) {
        Some(spec) => Demand::of_pod(spec)?.size(node.capacity),
        None => outside_the_api.least(node.capacity),
    };
    node.ledger.update(&id.uid, |record| record.size = Some(size)).map(|_| size)
}

/// For a pod whose VM was lost.
fn check_restart(node: &Node, id: &PodRef, start: Option<&Start>) -> Result<()> {
    match start {
        Some(Start::Fork(source)) => ensure!(
            !node.ledger.has_started(&id.uid),
            "this clone's VM was lost, and it does not fork pod {source:?} a second time; create the pod anew to fork again"
        ),
        Some(Start::Restore(name)) if node.ledger.has_started(&id.uid) => {
            let message = format!("the pod's VM was lost, so it starts from snapshot {name:?} again");
            node.cluster.warn(id, "RestoredAgain".into(), message);
        }
        _ => {}
    }
    Ok(())
}
