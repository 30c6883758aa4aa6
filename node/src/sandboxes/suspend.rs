//! Tells a suspension from any other end of a pod, and stores its state.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use tiffin_api::sandbox::{self, Mode};
use tiffin_api::snapshot::{SnapshotSpec, Source};
use tiffin_api::{Annotations, Key, Sandbox, Snapshot, gke};
use tiffin_proto::node::Tenant;
use tiffin_proto::shim::Bequest;

use crate::Node;
use crate::snapshots::write_suspended;

/// How long the kubelet may take to stop a pod that has left the API at once.
const KUBELET_LAG: Duration = Duration::from_secs(30);
/// With the pod's uid, a Snapshot's name stays within 253.
const MAX_NAME: usize = 200;

pub async fn keeps_state(node: &Node, tenant: &Tenant) -> Result<bool> {
    let Some((sandbox, pod)) = look_up(node, tenant).await? else { return Ok(false) };
    Ok(is_suspension(&sandbox, pod.as_deref(), tenant.since) || pod.as_deref().is_some_and(is_evicted))
}

pub async fn suspend(node: &Node, tenant: &Tenant, bequest: Bequest, taken_at: SystemTime) -> Result<()> {
    let Some((sandbox, pod)) = look_up(node, tenant).await? else { return Ok(()) };
    // Nobody asks for the named snapshot anew by evicting a pod that has gone on from it.
    let evicted = pod.as_deref().filter(|pod| is_evicted(pod));
    let continued = evicted.and_then(|pod| pod.annotations().get_key_value(gke::SNAPSHOT_NAME));
    let stem = &tenant.sandbox.name[..tenant.sandbox.name.len().min(MAX_NAME)];
    let metadata = ObjectMeta {
        name: Some(format!("{}-{}", stem.trim_end_matches('.'), tenant.pod.uid)),
        labels: Some([(sandbox::UID.into(), tenant.sandbox.uid.clone())].into()),
        annotations: continued.map(|(key, name)| [(key.clone(), name.clone())].into()),
        owner_references: sandbox.owner_ref(&()).map(|owner| vec![owner]),
        ..Default::default()
    };
    let spec = SnapshotSpec { source: Source::Suspended(tenant.sandbox.name.clone()), ttl: None };
    let resource =
        node.cluster.create_snapshot(&tenant.pod.namespace, &Snapshot { metadata, spec, status: None }).await?;
    write_suspended(node, &resource, &tenant.pod, pod.as_deref(), bequest, taken_at).await
}

/// Afresh, since the kubelet may be ahead of this daemon's watch. `None` if nobody wants the state.
async fn look_up(node: &Node, Tenant { pod: id, sandbox, .. }: &Tenant) -> Result<Option<(Sandbox, Option<Arc<Pod>>)>> {
    let cluster = &node.cluster;
    let (sandbox, pod) = tokio::try_join!(
        cluster.fetch_sandbox(&id.namespace, sandbox),
        cluster.fetch_by_name(&id.namespace, &id.name)
    )?;
    let pod = pod.filter(|pod| pod.uid().as_ref() == Some(&id.uid));
    // Upstream passes no annotation on to the pod of a suspended Sandbox, so either may have it.
    let is_cold = |sandbox: &Sandbox| {
        let places = pod.iter().map(|pod| pod.annotations().clone()).chain([sandbox.pod_annotations()]);
        let mut values = places.filter_map(|mut all| all.remove_entry(Key::Suspend.as_str()));
        values.any(|value| Annotations::of_pod("", &[value].into()).is_ok_and(|it| it.suspends_cold))
    };
    Ok(sandbox.filter(|sandbox| !is_cold(sandbox)).map(|sandbox| (sandbox, pod.clone())))
}

/// A resume may have been asked for already. The mode was then written after the pod's deletion.
fn is_suspension(sandbox: &Sandbox, pod: Option<&Pod>, started: SystemTime) -> bool {
    let deleted = match pod.map(|pod| &pod.metadata) {
        None => SystemTime::now() - KUBELET_LAG,
        Some(ObjectMeta { deletion_timestamp: Some(end), deletion_grace_period_seconds: grace, .. }) => {
            SystemTime::from(end.0) - Duration::from_secs(grace.unwrap_or(0).unsigned_abs())
        }
        // A probe has failed, or the like.
        Some(_) => return false,
    };
    let born = pod.and_then(|pod| pod.creation_timestamp()).map_or(started, |time| time.0.into());
    let owners = sandbox.managed_fields().iter().filter(|entry| {
        entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:spec"].get("f:operatingMode").is_some())
    });
    let mut writes = owners.filter_map(|entry| Some(SystemTime::from(entry.time.as_ref()?.0)));
    sandbox.spec.operating_mode == Mode::Suspended || writes.any(|time| time >= deleted && time > born)
}

/// By the eviction API, as in a drain, or by preemption or a taint.
fn is_evicted(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_some()
        && conditions.any(|it| it.type_ == "DisruptionTarget" && it.status == "True")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_plain_delete_is_no_suspension_but_one_that_is_taken_back_is() {
        let at = |second: u32| format!("2027-01-01T00:00:{second:02}Z");
        let judge = |mode: &str, written: u32, is_deleted: bool| {
            let fields = json!([{"time": at(written), "fieldsV1": {"f:spec": {"f:operatingMode": {}}}}]);
            let sandbox =
                json!({"metadata": {"managedFields": fields}, "spec": {"operatingMode": mode, "podTemplate": {}}});
            let deleted = is_deleted.then(|| at(50));
            let pod =
                json!({"creationTimestamp": at(10), "deletionTimestamp": deleted, "deletionGracePeriodSeconds": 30});
            let pod = serde_json::from_value(json!({"metadata": pod})).unwrap();
            is_suspension(&serde_json::from_value(sandbox).unwrap(), Some(&pod), SystemTime::now())
        };
        assert!(judge("Suspended", 19, true) && judge("Running", 20, true));
        assert!(!judge("Running", 19, true) && !judge("Running", 10, true) && !judge("Suspended", 20, false));
    }
}
