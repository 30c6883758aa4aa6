//! The Snapshot resource.
//!
//! The operator finds the source and names its node. That node's daemon then writes the snapshot and all the rest of
//! the status.

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "tiffin.dev", version = "v1alpha1", kind = "Snapshot", namespaced, status = "SnapshotStatus")]
#[kube(doc = "A running pod's memory and disks at one instant, kept on its node.")]
#[kube(selectable = ".status.source.node")]
#[kube(
    printcolumn(name = "Pod", type_ = "string", json_path = ".status.source.pod"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Size", type_ = "integer", json_path = ".status.size"),
    printcolumn(name = "Added", type_ = "integer", json_path = ".status.storedBytes"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodes[0]"),
    printcolumn(name = "Parent", type_ = "string", json_path = ".status.parent"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.expires"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[allow(clippy::duplicated_attributes, reason = "columns have the same type")]
pub struct SnapshotSpec {
    /// Exactly one of these.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed"}]))]
    pub source: Source,
    /// How long after its creation it is deleted, such as `1h30m` or `7d`. The default is never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    /// A running pod in this namespace.
    Pod(String),
    /// A running Sandbox in this namespace.
    Sandbox(String),
    /// The Sandbox that this is the suspended state of. Only a node makes such a one.
    Suspended(String),
    /// The pod through which `kubectl tiffin restore --from` sends a file.
    Upload(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SnapshotStatus {
    pub conditions: Vec<Condition>,
    /// The pod that the spec names, as it was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Found>,
    /// The nodes that hold its data, or are about to.
    pub nodes: Vec<String>,
    /// When its `ttl` runs out, or what is wrong with that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    /// Of a suspended state: the uid of the pod that has resumed it, or has started from something else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spent_by: Option<String>,
    /// Why that pod could not resume it. It is then an ordinary Snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<String>,
    #[serde(flatten)]
    pub contents: Contents,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Found {
    pub pod: String,
    pub uid: String,
    pub node: String,
}

// Known once it is ready.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Contents {
    /// The bytes of memory, disks and image layers that it holds.
    #[schemars(with = "Option<i64>")]
    pub size: Option<u64>,
    /// The bytes that it added to the node's disk, beyond what it shares with earlier snapshots.
    #[schemars(with = "Option<i64>")]
    pub stored_bytes: Option<u64>,
    /// The snapshot that its pod was last saved as, restored from or reset to.
    pub parent: Option<String>,
    /// The pod's persistent volumes and host paths, which are no part of it.
    pub volumes_left_out: Vec<String>,
    /// The hash of its manifest.
    pub digest: Option<String>,
    /// The pod's labels, annotations and spec.
    #[schemars(schema_with = "any_object")]
    pub template: Option<serde_json::Value>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: String,
}

/// The reason of the condition `Ready`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Its node has not begun.
    Pending,
    Writing,
    /// It is whole on the node's disk.
    Stored,
    /// For good: the instant has passed.
    Failed,
}

impl Phase {
    /// The whole list of conditions for a snapshot in this phase.
    pub fn conditions(self, message: impl Into<String>) -> Vec<Condition> {
        vec![Condition::new("Ready", self == Self::Stored, &format!("{self:?}"), message)]
    }

    /// With the condition's message.
    pub fn of(conditions: &[Condition]) -> (Self, &str) {
        let ready = conditions.iter().find(|it| it.kind == "Ready");
        let named = |ready: &Condition| {
            [Self::Writing, Self::Stored, Self::Failed].into_iter().find(|it| format!("{it:?}") == ready.reason)
        };
        (ready.and_then(named).unwrap_or(Self::Pending), ready.map_or("", |ready| &ready.message))
    }
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
        }
    }
}

impl Snapshot {
    pub fn phase(&self) -> (Phase, &str) {
        Phase::of(self.status.as_ref().map_or(&[], |status| &status.conditions))
    }

    pub fn is_suspended_state(&self) -> bool {
        matches!(self.spec.source, Source::Suspended(_))
    }

    pub fn spent_by(&self) -> Option<&str> {
        self.status.as_ref()?.spent_by.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use kube::CustomResourceExt;

    use super::*;

    #[test]
    fn the_manifest_follows_the_types() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests/snapshot-crd.yaml");
        let definition = serde_saphyr::to_string(&Snapshot::crd()).unwrap();
        let manifest = format!("# Generated from api/src/snapshot.rs.\n{definition}");
        if std::env::var_os("TIFFIN_REGENERATE").is_some() {
            std::fs::write(path, &manifest).unwrap();
        }
        let is_current = std::fs::read_to_string(path).is_ok_and(|stored| stored == manifest);
        assert!(is_current, "{path} is stale: run `TIFFIN_REGENERATE=1 cargo test -p tiffin-api`");
    }

    #[test]
    fn each_phase_is_read_back_from_its_conditions() {
        let mut snapshot = Snapshot::new("a", SnapshotSpec { source: Source::Pod("b".into()), ttl: None });
        assert_eq!(snapshot.phase(), (Phase::Pending, ""));
        for phase in [Phase::Pending, Phase::Writing, Phase::Stored, Phase::Failed] {
            snapshot.status = Some(SnapshotStatus { conditions: phase.conditions("why"), ..Default::default() });
            assert_eq!(snapshot.phase(), (phase, "why"));
        }
    }
}
