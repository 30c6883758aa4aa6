//! Finds the pod that a clone names, and checks that it may be forked.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tiffin_api::{Annotations, Key, check_running};
use tiffin_proto::node::PodRef;

use crate::Node;

pub async fn find(node: &Node, clone: &PodRef, name: &str) -> Result<Arc<Pod>> {
    // One watch brings both pods in order, so a cache that has the clone has all that was done to
    // the source before. A refusal is always confirmed.
    let cached = node.cluster.cached(clone).and_then(|_| node.cluster.cached_by_name(&clone.namespace, name));
    if let Some(source) = cached.filter(|source| check(source, &node.name).is_ok()) {
        return Ok(source);
    }
    let source = node.cluster.fetch_by_name(&clone.namespace, name).await?;
    source
        .with_context(|| format!("it does not exist in namespace {:?}", clone.namespace))
        .and_then(|source| check(&source, &node.name).map(|()| source))
        .with_context(|| format!("cannot fork pod {name:?}"))
}

fn check(source: &Pod, this_node: &str) -> Result<()> {
    check_running(source).map_err(anyhow::Error::msg)?;
    let annotations = Annotations::of_pod(&source.name_any(), source.annotations())?;
    ensure!(annotations.forkable, "it is annotated {}: \"false\"", Key::Forkable);
    let its_node = source.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default();
    ensure!(
        its_node == this_node,
        "it runs on node {its_node:?}, and this pod is on {this_node:?}; place the clone with nodeName or pod affinity"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check_with(part: &str, field: &str, value: Value) -> Result<()> {
        let mut pod = json!({
            "metadata": {"name": "source"},
            "spec": {"runtimeClassName": "tiffin", "nodeName": "here", "containers": []},
            "status": {"phase": "Running"},
        });
        pod[part][field] = value;
        check(&serde_json::from_value(pod).unwrap(), "here")
    }

    #[test]
    fn each_unfit_source_has_its_own_sentence() {
        check_with("metadata", "annotations", json!({"tiffin.dev/forkable": "true"})).unwrap();
        for (part, field, value, sentence) in [
            ("spec", "runtimeClassName", Value::Null, "not a tiffin pod"),
            ("spec", "nodeName", json!("there"), "nodeName or pod affinity"),
            ("metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z"), "being deleted"),
            ("metadata", "annotations", json!({"tiffin.dev/forkable": "False"}), "annotated tiffin.dev/forkable"),
            ("metadata", "annotations", json!({"tiffin.dev/forkable": "no"}), "must be"),
            ("status", "phase", json!("Pending"), "not running yet"),
            ("status", "phase", json!("Failed"), "has stopped"),
        ] {
            let error = check_with(part, field, value).unwrap_err().to_string();
            assert!(error.contains(sentence), "{error}");
        }
    }
}
