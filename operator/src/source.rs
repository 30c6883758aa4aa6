//! Finds the pod that a snapshot names, and so its node.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tiffin_api::sandbox::Mode;
use tiffin_api::snapshot::{Found, Phase, Source};
use tiffin_api::{Sandbox, check_running, plain_name};

use crate::object::Object;

/// The node that makes a suspended state names itself in the next moment.
const BEGUN_WITHIN: Duration = Duration::from_secs(60);

/// Gives the changes to the status of a snapshot that its node has not begun.
pub async fn examine(object: &Object) -> kube::Result<Value> {
    let source = &object.snapshot.spec.source;
    let (Source::Pod(text) | Source::Sandbox(text) | Source::Upload(text)) = source else {
        let age = object.snapshot.creation_timestamp().and_then(|made| SystemTime::from(made.0).elapsed().ok());
        return Ok(if age > Some(BEGUN_WITHIN) { failure("no node has begun to write it".into()) } else { json!({}) });
    };
    let Some(mut name) = plain_name(&text.trim().to_ascii_lowercase()) else {
        return Ok(failure("spec.source must be the bare name of a pod or a Sandbox in the same namespace".into()));
    };
    if let Source::Sandbox(_) = source {
        name = match Api::<Sandbox>::namespaced(object.client.clone(), object.namespace()).get_opt(&name).await? {
            None => return Ok(failure(format!("cannot use Sandbox {name:?}: it does not exist in this namespace"))),
            Some(sandbox) if sandbox.spec.operating_mode == Mode::Suspended => {
                return Ok(failure(format!("cannot use Sandbox {name:?}: it is suspended")));
            }
            Some(sandbox) => sandbox.pod_name(),
        };
    }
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
