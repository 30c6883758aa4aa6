//! A trigger makes one PodSnapshot, named by its uid, and reports how that has ended. It does not own it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, ObjectMeta};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, ResourceExt};
use tiffin_api::gke::{Named, ORIGIN_POD, PodSnapshot, PodSnapshotManualTrigger as Trigger, PodSnapshotSpec, Progress};
use tiffin_api::snapshot::{Condition, Phase};
use tiffin_api::{plain_name, sandbox};

use super::{pod_snapshot, report};

const TRIGGER: &str = "tiffin.dev/trigger";
/// The client and the nodes tell which is the newest by times of creation, which are cut to seconds.
const SPACING: Duration = Duration::from_secs(2);

pub fn of(snapshot: PodSnapshot) -> Option<ObjectRef<Trigger>> {
    Some(ObjectRef::new(snapshot.annotations().get(TRIGGER)?).within(&snapshot.namespace()?))
}

pub async fn reconcile(trigger: Arc<Trigger>, client: Client) -> kube::Result<Option<Duration>> {
    if trigger.status.as_ref().is_some_and(|status| !status.conditions.is_empty()) {
        return Ok(None);
    }
    let (namespace, name) = (trigger.namespace().unwrap_or_default(), trigger.uid().unwrap_or_default());
    let snapshots = Api::<PodSnapshot>::namespaced(client.clone(), &namespace);
    let Some(snapshot) = snapshots.get_opt(&name).await? else { return begin(&trigger, &client, &snapshots).await };
    let status = match pod_snapshot::phase(&snapshot) {
        (Phase::Stored, message) => Progress {
            conditions: vec![Condition::new("Triggered", true, "Complete", message)],
            snapshot_created: Some(Named { name }),
        },
        (Phase::Failed, cause) => {
            Progress { conditions: vec![Condition::new("Triggered", false, "Failed", cause)], snapshot_created: None }
        }
        _ => return Ok(None),
    };
    report(&Api::namespaced(client, &namespace), &*trigger, status).await.map(|()| None)
}

/// If there is no such pod, the Snapshot says so.
async fn begin(trigger: &Trigger, client: &Client, snapshots: &Api<PodSnapshot>) -> kube::Result<Option<Duration>> {
    let target = trigger.spec.target_pod.trim().to_ascii_lowercase();
    let pod = match plain_name(&target) {
        Some(name) => {
            Api::<Pod>::namespaced(client.clone(), &trigger.namespace().unwrap_or_default()).get_opt(&name).await?
        }
        None => None,
    };
    let hash = pod.as_ref().and_then(|pod| pod.labels().get(sandbox::NAME_HASH).cloned());
    if let Some(hash) = &hash {
        let siblings = snapshots.list(&ListParams::default().labels(&format!("{}={hash}", sandbox::NAME_HASH))).await?;
        let newest = siblings.iter().filter_map(ResourceExt::creation_timestamp).max();
        if let Some(Ok(wait)) =
            newest.map(|made| (SystemTime::from(made.0) + SPACING).duration_since(SystemTime::now()))
        {
            return Ok(Some(wait));
        }
    }
    let uid = pod.as_ref().and_then(sandbox::owner_of).map(|owner| owner.uid.clone());
    let labels = [(sandbox::NAME_HASH, hash), (sandbox::UID, uid)];
    let metadata = ObjectMeta {
        name: trigger.uid(),
        labels: Some(labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()),
        annotations: Some([(ORIGIN_POD.into(), target), (TRIGGER.into(), trigger.name_any())].into()),
        ..Default::default()
    };
    snapshots.create(&Default::default(), &PodSnapshot { metadata, spec: PodSnapshotSpec {}, status: None }).await?;
    Ok(None)
}
