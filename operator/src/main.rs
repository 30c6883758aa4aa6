//! The controller of Snapshots. It finds a snapshot's node, and deletes it in its time; that node does the rest.
//! It also serves GKE's resources, in terms of Snapshots.
//!
//! It remembers nothing, and each write holds only for the version that it was decided on. So it can restart at any
//! time, and replicas need no leader.

mod control;
mod expiry;
mod finalizer;
mod gke;
mod object;
mod source;
mod suspended;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Parser;
use kube::runtime::events::EventType;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client};
use serde_json::json;
use tiffin_api::Snapshot;
use tiffin_api::snapshot::Phase;

use crate::expiry::Expiry;
use crate::object::Object;

/// Pods and nodes are not watched: few snapshots wait on one, and seldom for long.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// Timers do not follow the wall clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// tiffin's controller of Snapshots. It reaches the cluster through KUBECONFIG, or as its service account.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Neither install nor serve the resources of podsnapshot.gke.io.
    #[arg(long)]
    no_gke_snapshots: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { no_gke_snapshots } = Arguments::parse();
    let client = Client::try_default().await.context("cannot configure the Kubernetes client")?;
    let snapshots = Controller::new(Api::<Snapshot>::all(client.clone()), watcher::Config::default());
    let pod_snapshots = async {
        if !no_gke_snapshots {
            gke::serve(&client).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        () = control::run(snapshots.shutdown_on_signal(), &client, reconcile) => Ok(()),
        never = pod_snapshots => never,
    }
}

async fn reconcile(snapshot: Arc<Snapshot>, client: Client) -> kube::Result<Option<Duration>> {
    let mut object = Object::new(client, Snapshot::clone(&snapshot));
    match snapshot.metadata.deletion_timestamp {
        Some(_) => finalizer::release(&mut object).await,
        None => keep(&mut object).await,
    }
}

/// Gives the time after which there is more to do, even if the snapshot does not change.
async fn keep(object: &mut Object) -> kube::Result<Option<Duration>> {
    let expiry = Expiry::of(&object.snapshot);
    let left = expiry.left(SystemTime::now());
    if left.is_some_and(|left| left.is_zero()) {
        object.delete().await?;
        object.announce(EventType::Normal, "Expired", "its ttl has run out").await;
        return Ok(None);
    }
    finalizer::hold(object).await?;
    suspended::tidy(object).await?;

    // One write holds all changes, so that none gets in the way of the node's.
    let was_pending = object.snapshot.phase().0 == Phase::Pending;
    let mut changes = if was_pending { source::examine(object).await? } else { json!({}) };
    let has_new_expiry = expiry.text() != object.status().expires;
    if has_new_expiry {
        changes["expires"] = json!(expiry.text());
    }
    if changes != json!({}) {
        object.patch_status(changes).await?;
    }

    if let (true, Expiry::Unreadable(problem)) = (has_new_expiry, &expiry) {
        object.announce(EventType::Warning, "InvalidTTL", problem).await;
    }
    match object.snapshot.phase() {
        (Phase::Pending, _) => return Ok(Some(left.unwrap_or(Duration::MAX).min(LOOK_AGAIN_AFTER))),
        (Phase::Failed, problem) if was_pending => object.announce(EventType::Warning, "Failed", problem).await,
        _ => {}
    }
    Ok(left.map(|left| left.min(LONGEST_SLEEP)))
}
