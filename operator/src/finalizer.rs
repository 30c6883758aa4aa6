//! Keeps a deleted Snapshot until its nodes have removed its data.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::LOOK_AGAIN_AFTER;
use crate::object::Object;

const FINALIZER: &str = "tiffin.dev/data";

pub async fn hold(object: &mut Object) -> kube::Result<()> {
    if is_held(object) {
        return Ok(());
    }
    let finalizers = [object.snapshot.finalizers(), &[FINALIZER.into()]].concat();
    object.patch_metadata(json!({"finalizers": finalizers})).await
}

/// Does not wait for a node that is down: if it comes back, it collects what no Snapshot names.
pub async fn release(object: &mut Object) -> kube::Result<Option<Duration>> {
    if !is_held(object) {
        return Ok(None);
    }
    for name in object.status().nodes {
        if Api::all(object.client.clone()).get_opt(&name).await?.is_some_and(is_ready) {
            return Ok(Some(LOOK_AGAIN_AFTER));
        }
    }
    let others = Vec::from_iter(object.snapshot.finalizers().iter().filter(|it| *it != FINALIZER));
    object.patch_metadata(json!({"finalizers": others})).await.map(|()| None)
}

fn is_held(object: &Object) -> bool {
    object.snapshot.finalizers().iter().any(|it| it == FINALIZER)
}

fn is_ready(node: Node) -> bool {
    let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
    conditions.iter().any(|it| it.type_ == "Ready" && it.status == "True")
}
