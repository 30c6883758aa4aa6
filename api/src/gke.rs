//! GKE's pod snapshots, as far as the upstream SDK's snapshot client uses them.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::snapshot::Condition;

/// The annotation of a pod that is to be restored.
pub const SNAPSHOT_NAME: &str = "podsnapshot.gke.io/ps-name";
pub const ORIGIN_POD: &str = "podsnapshot.gke.io/origin-pod";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "podsnapshot.gke.io",
    version = "v1",
    kind = "PodSnapshotManualTrigger",
    namespaced,
    status = "Progress"
)]
#[kube(doc = "Asks tiffin for a PodSnapshot of a running pod.")]
#[serde(rename_all = "camelCase")]
pub struct TriggerSpec {
    pub target_pod: String,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "podsnapshot.gke.io", version = "v1", kind = "PodSnapshot", namespaced, status = "Progress")]
#[kube(doc = "Stands for the tiffin Snapshot of the same name.")]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[0].reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct PodSnapshotSpec {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Progress {
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_created: Option<Named>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Named {
    pub name: String,
}
