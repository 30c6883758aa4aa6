//! Finds the pod that a snapshot names, and so its node.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tiffin_api::snapshot::{Found, Phase, Source};
use tiffin_api::{check_running, plain_name};

use crate::object::Object;

/// Gives the changes to the status of a snapshot that its node has not begun.
pub async fn examine(object: &Object) -> kube::Result<Value> {
    let (Source::Pod(text) | Source::Upload(text)) = &object.snapshot.spec.source;
    let Some(name) = plain_name(&text.trim().to_ascii_lowercase()) else {
        return Ok(failure("spec.source must be the bare name of a pod in the same namespace".into()));
    };
    let pod = Api::namespaced(object.client.clone(), object.namespace()).get_opt(&name).await?;
    let earlier = object.status().source;
    Ok(match check(pod, earlier.as_ref()) {
        Err(problem) => failure(format!("cannot use pod {name:?}: {problem}")),
        Ok(_) if earlier.is_some() => json!({}),
        Ok(found) => {
            let conditions = Phase::Pending.conditions(format!("waiting for tiffin-node on {}", found.node));
            json!({"conditions": conditions, "nodes": [found.node], "source": found})
        }
    })
}

fn check(pod: Option<Pod>, earlier: Option<&Found>) -> Result<Found, &'static str> {
    let pod = pod.ok_or("it does not exist in this namespace")?;
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
    let found = Found { pod: pod.name_any(), uid: pod.uid().unwrap_or_default(), node };
    if earlier.is_some_and(|earlier| *earlier != found) {
        return Err("another pod has taken its name");
    }
    check_running(&pod).map(|()| found)
}

fn failure(message: String) -> Value {
    json!({"conditions": Phase::Failed.conditions(message)})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(part: &str, field: &str, value: Value) -> Option<Pod> {
        let spec = json!({"runtimeClassName": "tiffin", "nodeName": "n", "containers": []});
        let mut pod = json!({"metadata": {"name": "p", "uid": "1"}, "spec": spec, "status": {"phase": "Running"}});
        pod[part][field] = value;
        serde_json::from_value(pod).ok()
    }

    #[test]
    fn only_the_running_pod_that_was_found_first_will_do() {
        let found = check(pod("spec", "runtimeClassName", json!("tiffin-large")), None).unwrap();
        assert_eq!(found, Found { pod: "p".into(), uid: "1".into(), node: "n".into() });
        for (pod, words) in [
            (None, "does not exist"),
            (pod("metadata", "uid", json!("2")), "taken its name"),
            (pod("metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z")), "being deleted"),
            (pod("spec", "runtimeClassName", Value::Null), "not a tiffin pod"),
            (pod("status", "phase", json!("Pending")), "not running yet"),
            (pod("status", "phase", json!("Succeeded")), "has stopped"),
        ] {
            assert!(check(pod, Some(&found)).unwrap_err().contains(words), "{words}");
        }
    }
}
