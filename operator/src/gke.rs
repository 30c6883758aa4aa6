//! GKE's resources: a trigger makes a PodSnapshot, which makes and owns the Snapshot of its name.

mod pod_snapshot;
mod trigger;

use std::fmt::Debug;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::runtime::Controller;
use kube::{Api, Client, CustomResourceExt, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tiffin_api::Snapshot;
use tiffin_api::gke::{PodSnapshot, PodSnapshotManualTrigger, Progress};

use crate::control::{self, RETRY_AFTER};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const OPERATOR: &str = "tiffin-operator";

/// Ends at once in a cluster that has these resources from another.
pub async fn serve(client: &Client) {
    loop {
        match install(Api::all(client.clone())).await {
            Ok(true) => break,
            Ok(false) => return eprintln!("the cluster has a podsnapshot.gke.io of its own, which is left to it"),
            Err(error) => eprintln!("cannot install podsnapshot.gke.io: {error}"),
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
    let (pod_snapshots, all) = (Api::<PodSnapshot>::all(client.clone()), Default::default);
    let triggers = Controller::new(Api::all(client.clone()), all()).watches(pod_snapshots.clone(), all(), trigger::of);
    let pod_snapshots = Controller::new(pod_snapshots, all()).owns(Api::<Snapshot>::all(client.clone()), all());
    tokio::join!(
        control::run(triggers, client, trigger::reconcile),
        control::run(pod_snapshots, client, pod_snapshot::reconcile)
    );
}

/// They are not among the manifests, since applying those would replace GKE's own.
async fn install(definitions: Api<CustomResourceDefinition>) -> kube::Result<bool> {
    let ours = [PodSnapshot::crd(), PodSnapshotManualTrigger::crd()];
    for definition in &ours {
        let present = definitions.get_opt(&definition.name_any()).await?;
        if present.is_some_and(|present| present.labels().get(MANAGED_BY).is_none_or(|by| by != OPERATOR)) {
            return Ok(false);
        }
    }
    for mut definition in ours {
        definition.labels_mut().insert(MANAGED_BY.into(), OPERATOR.into());
        definitions.patch(&definition.name_any(), &PatchParams::apply(OPERATOR), &Patch::Apply(&definition)).await?;
    }
    Ok(true)
}

async fn report<K: Resource + Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    seen: &K,
    status: Progress,
) -> kube::Result<()> {
    let patch = json!({"metadata": {"resourceVersion": seen.resource_version()}, "status": status});
    api.patch_status(&seen.name_any(), &Default::default(), &Patch::Merge(patch)).await.map(drop)
}
