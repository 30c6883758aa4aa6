//! A PodSnapshot shows the phase of its Snapshot, and neither outlives the other.

use std::sync::Arc;
use std::time::Duration;

use kube::api::ObjectMeta;
use kube::{Api, Client, Resource, ResourceExt};
use tiffin_api::Snapshot;
use tiffin_api::gke::{ORIGIN_POD, PodSnapshot, Progress};
use tiffin_api::snapshot::{Phase, SnapshotSpec, Source};

use super::report;

pub fn phase(facade: &PodSnapshot) -> (Phase, &str) {
    Phase::of(facade.status.as_ref().map_or(&[], |status| &status.conditions))
}

pub async fn reconcile(facade: Arc<PodSnapshot>, client: Client) -> kube::Result<Option<Duration>> {
    let (namespace, name) = (facade.namespace().unwrap_or_default(), facade.name_any());
    let (facades, snapshots) =
        (Api::namespaced(client.clone(), &namespace), Api::<Snapshot>::namespaced(client, &namespace));
    match snapshots.get_opt(&name).await? {
        _ if facade.metadata.deletion_timestamp.is_some() => {}
        Some(snapshot) if snapshot.phase() == phase(&facade) => {}
        Some(snapshot) => {
            let conditions = snapshot.status.unwrap_or_default().conditions;
            report(&facades, &*facade, Progress { conditions, snapshot_created: None }).await?
        }
        None if facade.status.is_some() => drop(facades.delete(&name, &Default::default()).await?),
        None => drop(snapshots.create(&Default::default(), &snapshot_for(&facade)).await?),
    }
    Ok(None)
}

fn snapshot_for(facade: &PodSnapshot) -> Snapshot {
    let metadata = ObjectMeta {
        name: facade.metadata.name.clone(),
        labels: facade.metadata.labels.clone(),
        owner_references: facade.owner_ref(&()).map(|owner| vec![owner]),
        ..Default::default()
    };
    let source = Source::Pod(facade.annotations().get(ORIGIN_POD).cloned().unwrap_or_default());
    Snapshot { metadata, spec: SnapshotSpec { source, ttl: None }, status: None }
}
