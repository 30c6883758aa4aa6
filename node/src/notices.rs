//! Events for the unsupported fields that never come to an admission.

use std::collections::HashSet;

use kube::ResourceExt;
use tiffin_api::is_runtime_class;
use tiffin_proto::node::PodRef;

use crate::cluster::Cluster;
use crate::refusals;

/// Says each thing once for each pod.
pub async fn follow(cluster: &Cluster) {
    let (mut changes, mut said) = (cluster.changes(), HashSet::new());
    loop {
        let mut due = HashSet::new();
        for pod in cluster.cached_pods() {
            let spec = pod.spec.iter().filter(|spec| spec.runtime_class_name.as_deref().is_some_and(is_runtime_class));
            for message in spec.flat_map(refusals::unasked) {
                let uid = pod.uid().unwrap_or_default();
                if !said.contains(&(uid.clone(), message.clone())) {
                    let id = PodRef {
                        namespace: pod.namespace().unwrap_or_default(),
                        name: pod.name_any(),
                        uid: uid.clone(),
                    };
                    cluster.warn(&id, "Unsupported".into(), message.clone());
                }
                due.insert((uid, message));
            }
        }
        said = due;
        if changes.changed().await.is_err() {
            return;
        }
    }
}
