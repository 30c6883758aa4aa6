//! Decides how a pod starts, or why it does not.

mod wishes;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::PodSpec;
use kube::ResourceExt;
use tiffin_api::Start;
use tiffin_proto::builtin::SnapshotRef;
use tiffin_proto::monitor::Size;
use tiffin_proto::node::{self, Admission, Origin, PodRef, Terms};
use tiffin_proto::shim::Bequest;

use self::wishes::Wishes;
use crate::size::Demand;
use crate::snapshots::restore;
use crate::{Node, refusals, source};

/// The kubelet sets this on each of its pods, to `api` unless the pod is static.
const CONFIG_SOURCE: &str = "kubernetes.io/config.source";

pub async fn admit(node: &Node, asked: &node::Pod) -> Result<Admission> {
    let annotations: BTreeMap<_, _> = asked.annotations.iter().cloned().collect();
    let config_source = annotations.get(CONFIG_SOURCE);
    let in_api = config_source.is_some_and(|source| source == "api") || node.cluster.cached(&asked.pod).is_some();
    let pod = match in_api {
        true => Some(node.cluster.pod(&asked.pod).await?.context("the pod is no longer in the API server")?),
        false => None,
    };
    let (id, spec) = (&asked.pod, pod.as_ref().and_then(|pod| pod.spec.as_ref()));
    let Wishes { start, demand, terms } = match &pod {
        Some(pod) => Wishes::of_pod(node, id, pod).await?,
        None => Wishes::of_sandbox(node, id, &annotations)?,
    };
    let (origin, size, parent) = match (node.snapshots.expected(&id.uid), start) {
        (Some(snapshot), _) => {
            let (bequest, size) = restore::from(node, None, &snapshot, spec, demand).await.context("cannot restore")?;
            (Origin::Snapshot { name: "the checkpoint".into(), bequest }, Some(size), None)
        }
        (None, Some(Start::Restore(name))) => {
            let restored =
                async { restore::from(node, None, &restore::find(node, id, &name, None).await?, spec, demand).await };
            let (bequest, size) = restored.await.with_context(|| format!("cannot restore snapshot {name:?}"))?;
            if node.ledger.has_started(&id.uid) {
                let message = format!("the pod's VM was lost, so it starts from snapshot {name:?} again");
                node.cluster.warn(id, "RestoredAgain".into(), message);
            }
            (Origin::Snapshot { name: format!("snapshot {name:?}"), bequest }, Some(size), Some(name))
        }
        (None, Some(Start::Fork(name))) => {
            refuse_second_fork(node, id, &name)?;
            let (uid, size) = match spec {
                Some(spec) => find_source(node, id, &name, spec, demand).await?,
                None => (None, None),
            };
            let parent = uid.as_ref().and_then(|uid| node.ledger.parent(uid));
            (Origin::Fork { name, uid }, size, parent)
        }
        (None, None) => {
            let size = demand.size(node.capacity);
            (Origin::Template(node.templates.get(size).await?), Some(size), None)
        }
    };
    // Only the kubelet starts a pod again by itself.
    if in_api || config_source.is_some() {
        node.ledger.admit(&id.uid, size, parent)?;
    }
    Ok(Admission { origin, terms })
}

/// What takes a running pod back to a snapshot.
pub async fn reset(node: &Node, id: &PodRef, SnapshotRef { name, uid }: &SnapshotRef) -> Result<(Bequest, Terms)> {
    let open = async {
        let pod = node.cluster.pod(id).await?.context("the pod is not in the API server")?;
        let Wishes { demand, terms, .. } = Wishes::of_pod(node, id, &pod).await?;
        let snapshot = restore::find(node, id, name, Some(uid)).await?;
        anyhow::Ok((restore::from(node, Some(&id.uid), &snapshot, pod.spec.as_ref(), demand).await?.0, terms))
    };
    open.await.with_context(|| format!("cannot reset to snapshot {name:?}"))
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

/// Its uid, and the size that its clone will have.
async fn find_source(
    node: &Node,
    id: &PodRef,
    name: &str,
    spec: &PodSpec,
    demand: Demand,
) -> Result<(Option<String>, Option<Size>)> {
    let source = source::find(node, id, name).await?;
    let check = || {
        let size = source.uid().and_then(|uid| node.ledger.size(&uid));
        let size = size.map(|size| demand.take_over(size, node.capacity)).transpose()?;
        source.spec.iter().try_for_each(|source| refusals::check_clone(source, spec)).map(|()| size)
    };
    Ok((source.uid(), check().with_context(|| format!("cannot fork pod {name:?}"))?))
}

fn refuse_second_fork(node: &Node, id: &PodRef, source: &str) -> Result<()> {
    ensure!(
        !node.ledger.has_started(&id.uid),
        "this clone's VM was lost, and it does not fork pod {source:?} a second time; create the pod anew to fork again"
    );
    Ok(())
}
