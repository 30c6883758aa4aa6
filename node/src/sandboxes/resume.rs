//! What a Sandbox's new pod starts from.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use tiffin_api::snapshot::Phase;
use tiffin_api::{Annotations, Key, Sandbox, Snapshot, Start, gke, sandbox};
use tiffin_proto::node::{PodRef, Receipt, SandboxRef};
use tiffin_proto::shim;
use tokio::time::{Instant, sleep};

use crate::Node;
use crate::snapshots::advance;

const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// Times in the API are cut to seconds, and a controller writes a status after it has made a pod.
const SLACK: Duration = Duration::from_secs(2);

pub enum Pick {
    /// The Sandbox's suspended state.
    Own(String),
    Other(Option<Start>),
}

/// The first of: the snapshot that GKE's annotation names, the suspended state, GKE's newest, the other annotations.
pub async fn pick(
    node: &Node,
    id: &PodRef,
    pod: &Pod,
    owner: &SandboxRef,
    annotations: &Annotations,
    receipt: &mut Receipt,
) -> Result<Pick> {
    await_predecessor(id).await?;
    let cluster = &node.cluster;
    let (mut snapshots, sandbox) = tokio::try_join!(
        cluster.fetch_snapshots_of(&id.namespace, &owner.uid),
        cluster.fetch_sandbox(&id.namespace, owner)
    )?;
    snapshots.retain(|it| it.metadata.deletion_timestamp.is_none());
    snapshots.sort_by_key(|it| it.creation_timestamp());
    let (mut states, asked_for): (Vec<_>, Vec<_>) = snapshots.into_iter().partition(Snapshot::is_suspended_state);
    states.retain(|state| state.spent_by().is_none_or(|uid| uid == id.uid));
    let newest = asked_for.iter().rfind(|it| it.phase().0 == Phase::Stored).map(ResourceExt::name_any);
    receipt.spent = states.iter().map(ResourceExt::name_any).collect();

    let (state, named) = (states.last(), annotations.pod_snapshot.as_ref());
    let is_continued = |name| state.is_some_and(|state| state.annotations().get(gke::SNAPSHOT_NAME) == Some(name));
    if let Some(name) = named.filter(|&name| !is_continued(name)) {
        return check_owner(node, id, owner, name).await.map(|()| Pick::Other(annotations.origin()));
    }
    let otherwise = Pick::Other(annotations.start.clone());
    let warn = |reason: &str, message: String| cluster.warn(id, reason.into(), message);
    match (state, newest) {
        (Some(state), _) if state.spent_by().is_some() && node.ledger.has_started(&id.uid) => {
            node.snapshots.mounts.verify(&state.uid().unwrap_or_default()).await?;
            warn(
                "NotResumed",
                format!("the pod's VM was lost, and snapshot {:?} is resumed only once", state.name_any()),
            );
            Ok(otherwise)
        }
        (Some(state), newest) => {
            // GKE's client looks for the name of the newest of its own.
            let later = newest.map(|name| format!(", which is later than PodSnapshot {name:?}")).unwrap_or_default();
            receipt.restored = Some(format!("resumed from snapshot {:?}{later}", state.name_any()));
            Ok(Pick::Own(state.name_any()))
        }
        (None, _) if !sandbox.is_some_and(|sandbox| follows_resume(pod, &sandbox)) => Ok(otherwise),
        (None, Some(name)) => Ok(Pick::Other(Some(Start::Restore(name)))),
        (None, None) => {
            if !annotations.suspends_cold {
                warn("NotResumed", "its Sandbox has no suspended state, so the pod starts afresh".into());
            }
            Ok(otherwise)
        }
    }
}

pub async fn spend(node: &Node, id: &PodRef, receipt: &Receipt) -> Result<()> {
    for name in &receipt.spent {
        let cause = receipt.set_aside.as_ref().filter(|(unfit, _)| unfit == name).map(|(_, cause)| cause);
        let state = node.cluster.fetch_snapshot(&id.namespace, name).await?;
        if state.spent_by().is_none() {
            advance(node, &state, json!({"spentBy": id.uid, "setAside": cause})).await?;
        }
        if let Some(cause) = cause {
            let message = format!("the pod starts cold, and its earlier state is kept as Snapshot {name:?}: {cause}");
            node.cluster.warn(id, "NotResumed".into(), message);
        }
    }
    Ok(())
}

/// A pod without a grace period leaves the API at once, and may still be writing its state.
async fn await_predecessor(id: &PodRef) -> Result<()> {
    let give_up = Instant::now() + PATIENCE;
    while shim::is_present(&id.namespace, &id.name) {
        ensure!(Instant::now() < give_up, "its Sandbox's last pod is still stopping, or storing its state");
        sleep(LOOK_AGAIN_AFTER).await;
    }
    Ok(())
}

/// GKE's client knows a Sandbox's snapshots only by a hash of its name.
async fn check_owner(node: &Node, id: &PodRef, owner: &SandboxRef, name: &str) -> Result<()> {
    // The restore says what else is wrong with it.
    let Ok(snapshot) = node.cluster.fetch_snapshot(&id.namespace, name).await else { return Ok(()) };
    let is_namesake = snapshot.status.as_ref().and_then(|it| it.source.as_ref()).is_some_and(|it| it.pod == id.name);
    ensure!(
        !is_namesake || snapshot.labels().get(sandbox::UID).is_none_or(|uid| *uid == owner.uid),
        "snapshot {name:?} is of an earlier Sandbox with this name; if it is meant, name it in {}",
        Key::RestoreFrom
    );
    Ok(())
}

/// Whether the pod was made because its Sandbox left the mode Suspended.
fn follows_resume(pod: &Pod, sandbox: &Sandbox) -> bool {
    let [pod_made, sandbox_made] = [pod.creation_timestamp(), sandbox.creation_timestamp()]
        .map(|time| time.map_or(SystemTime::UNIX_EPOCH, |time| time.0.into()));
    sandbox.condition("Suspended").is_some_and(|condition| {
        let changed = SystemTime::from(condition.last_transition_time.0);
        condition.status == "True" || changed + SLACK >= pod_made && changed > sandbox_made + SLACK
    })
}
