//! Upstream's Sandbox, as far as tiffin reads it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const NAME_HASH: &str = "agents.x-k8s.io/sandbox-name-hash";
/// The label of a pod that no claim has taken yet.
pub const POOLED: &str = "agents.x-k8s.io/warm-pool-sandbox";
/// The label of a Snapshot that this Sandbox may start from unasked. A name would pass to the next Sandbox that has it.
pub const UID: &str = "tiffin.dev/sandbox-uid";
const POD_NAME: &str = "agents.x-k8s.io/pod-name";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "agents.x-k8s.io", version = "v1beta1", kind = "Sandbox", plural = "sandboxes", namespaced)]
#[kube(status = "SandboxStatus", schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub struct SandboxSpec {
    #[serde(default)]
    pub operating_mode: Mode,
    pub pod_template: Value,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    Suspended,
    #[default]
    #[serde(other)]
    Running,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxStatus {
    #[serde(default)]
    conditions: Vec<Condition>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Sandbox {
    pub fn pod_name(&self) -> String {
        self.annotations().get(POD_NAME).cloned().unwrap_or_else(|| self.name_any())
    }

    pub fn pod_annotations(&self) -> BTreeMap<String, String> {
        BTreeMap::deserialize(&self.spec.pod_template["metadata"]["annotations"]).unwrap_or_default()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// Whether the condition holds, and its controller has seen the present spec.
    pub fn is(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|it| it.status == "True" && it.observed_generation >= self.metadata.generation)
    }
}

pub fn owner_of(pod: &Pod) -> Option<&OwnerReference> {
    let is_sandbox =
        |owner: &&OwnerReference| owner.kind == "Sandbox" && owner.api_version.starts_with("agents.x-k8s.io/");
    pod.owner_references().iter().filter(|owner| owner.controller == Some(true)).find(is_sandbox)
}
