//! From the pod that a snapshot was taken of to a new one.

pub mod labels;
pub mod untrusted;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Affinity, Pod, PodSpec, PodTemplateSpec, Toleration};
use kube::api::ObjectMeta;
use serde_json::{Value, json};
use tiffin_api::{Key, Snapshot, is_runtime_class};

pub const NO_TEMPLATE: &str = "it was taken of a pod outside the Kubernetes API, so it holds no pod spec";

/// The beginnings of the annotations that describe one pod, and no copy of it.
const PERSONAL_ANNOTATIONS: [&str; 8] = [
    "agents.x-k8s.io/",
    "batch.kubernetes.io/",
    "cni.projectcalico.org/containerID",
    "cni.projectcalico.org/podIP",
    "k8s.v1.cni.cncf.io/network-status",
    "kubectl.kubernetes.io/last-applied-configuration",
    "kubernetes.io/config.",
    "podsnapshot.gke.io/",
];

/// The source's pod, without what it was given for being that pod, in that place.
pub fn from_template(template: Value) -> Result<Pod> {
    let template: PodTemplateSpec = serde_json::from_value(template).context("its pod spec is malformed")?;
    let ObjectMeta { labels, mut annotations, .. } = template.metadata.unwrap_or_default();
    if let Some(annotations) = &mut annotations {
        annotations.retain(|key, _| !PERSONAL_ANNOTATIONS.iter().any(|prefix| key.starts_with(prefix)));
        for key in [Key::ForkFrom, Key::RestoreFrom, Key::ShareVolumes] {
            annotations.remove(key.as_str());
        }
    }
    let mut spec = PodSpec {
        // Its identity.
        hostname: None,
        subdomain: None,
        set_hostname_as_fqdn: None,
        readiness_gates: None,
        ephemeral_containers: None,
        // Its place. The snapshot's node decides that now.
        node_name: None,
        node_selector: None,
        affinity: None,
        topology_spread_constraints: None,
        // Admission fills these in again.
        overhead: None,
        priority: None,
        preemption_policy: None,
        ..template.spec.context("its pod has no spec")?
    };
    ensure!(spec.runtime_class_name.as_deref().is_some_and(is_runtime_class), "its pod is not a tiffin pod");
    retain(&mut spec.tolerations, |toleration| !is_injected(toleration));
    remove_injected_token(&mut spec);
    Ok(Pod { metadata: ObjectMeta { labels, annotations, ..Default::default() }, spec: Some(spec), status: None })
}

pub fn of_snapshot(snapshot: &Snapshot) -> Result<Pod> {
    from_template(snapshot.status.as_ref().and_then(|it| it.contents.template.clone()).context(NO_TEMPLATE)?)
}

/// Lets the pod run only where the snapshot's data is.
pub fn place(pod: &mut Pod, snapshot: &Snapshot) -> Result<()> {
    // A term can name only one node.
    let term = |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let terms = Vec::from_iter(snapshot.status.iter().flat_map(|status| &status.nodes).map(term));
    ensure!(!terms.is_empty(), "no node holds its data");
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let affinity = Affinity { node_affinity: Some(serde_json::from_value(required)?), ..Default::default() };
    pod.spec.get_or_insert_default().affinity = Some(affinity);
    Ok(())
}

fn is_injected(toleration: &Toleration) -> bool {
    let is_default = |key: &str| ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].contains(&key);
    toleration.key.as_deref().is_some_and(is_default) && toleration.toleration_seconds == Some(300)
}

fn remove_injected_token(spec: &mut PodSpec) {
    let volumes = spec.volumes.iter().flatten();
    let tokens = volumes.filter(|volume| volume.name.starts_with("kube-api-access-") && volume.projected.is_some());
    let names = Vec::from_iter(tokens.map(|volume| volume.name.clone()));
    retain(&mut spec.volumes, |volume| !names.contains(&volume.name));
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        retain(&mut container.volume_mounts, |mount| !names.contains(&mount.name));
    }
}

fn retain<T>(list: &mut Option<Vec<T>>, keep: impl Fn(&T) -> bool) {
    *list = Some(Vec::from_iter(list.take().into_iter().flatten().filter(keep))).filter(|list| !list.is_empty());
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the API server makes of `kubectl run`.
    pub fn ordinary() -> Value {
        let toleration = json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "tolerationSeconds": 300});
        json!({
            "metadata": {
                "name": "source",
                "uid": "1",
                "labels": {"run": "source"},
                "annotations": {"tiffin.dev/fork-from": "a", "tiffin.dev/share-volumes": "b", "note": "c"},
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "a", "uid": "2"}],
            },
            "spec": {
                "runtimeClassName": "tiffin",
                "nodeName": "node",
                "hostname": "source",
                "overhead": {"memory": "64Mi"},
                "priority": 0,
                "serviceAccountName": "default",
                "tolerations": [toleration],
                "volumes": [{"name": "kube-api-access-abcde", "projected": {"sources": []}}],
                "containers": [{"name": "main", "volumeMounts": [{"name": "kube-api-access-abcde", "mountPath": "/t"}]}],
            },
        })
    }

    #[test]
    fn a_new_pod_has_nothing_that_was_its_sources_alone() {
        let pod = json!(from_template(ordinary()).unwrap());
        assert_eq!(pod["metadata"], json!({"labels": {"run": "source"}, "annotations": {"note": "c"}}));
        let spec =
            json!({"runtimeClassName": "tiffin", "serviceAccountName": "default", "containers": [{"name": "main"}]});
        assert_eq!(pod["spec"], spec);
    }

    #[test]
    fn e9_no_template_makes_a_pod_of_another_runtime() {
        for class in [Value::Null, json!("runc")] {
            let mut template = ordinary();
            template["spec"]["runtimeClassName"] = class;
            assert!(from_template(template).unwrap_err().to_string().contains("not a tiffin pod"));
        }
    }
}
