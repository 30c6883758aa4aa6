//! One Snapshot in the API. A write fails with a conflict if another has changed it since it was read.

use kube::api::{DeleteParams, Patch, Preconditions};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use tiffin_api::Snapshot;
use tiffin_api::snapshot::SnapshotStatus;

pub struct Object {
    pub client: Client,
    /// As the last write has left it.
    pub snapshot: Snapshot,
}

impl Object {
    pub fn new(client: Client, snapshot: Snapshot) -> Self {
        Self { client, snapshot }
    }

    pub fn namespace(&self) -> &str {
        self.snapshot.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn status(&self) -> SnapshotStatus {
        self.snapshot.status.clone().unwrap_or_default()
    }

    pub async fn patch_metadata(&mut self, changes: Value) -> kube::Result<()> {
        let patch = self.guarded(json!({"metadata": changes}));
        self.snapshot = self.api().patch(&self.snapshot.name_any(), &Default::default(), &patch).await?;
        Ok(())
    }

    pub async fn patch_status(&mut self, changes: Value) -> kube::Result<()> {
        let patch = self.guarded(json!({"status": changes}));
        self.snapshot = self.api().patch_status(&self.snapshot.name_any(), &Default::default(), &patch).await?;
        Ok(())
    }

    pub async fn delete(&self) -> kube::Result<()> {
        let unchanged = Preconditions { resource_version: self.snapshot.resource_version(), uid: self.snapshot.uid() };
        let options = DeleteParams::default().preconditions(unchanged);
        self.api().delete(&self.snapshot.name_any(), &options).await.map(drop)
    }

    /// Follows a write that succeeded, so only one replica says each thing.
    pub async fn announce(&self, type_: EventType, reason: &str, message: &str) {
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(message.into()),
            action: "Reconcile".into(),
            secondary: None,
        };
        // A recorder that is kept would fold a new message into the last one of the same reason.
        let recorder = Recorder::new(self.client.clone(), "tiffin-operator".into());
        if let Err(error) = recorder.publish(&event, &self.snapshot.object_ref(&())).await {
            eprintln!("cannot record an event: {error}");
        }
    }

    fn guarded(&self, mut patch: Value) -> Patch<Value> {
        patch["metadata"]["resourceVersion"] = json!(self.snapshot.resource_version());
        Patch::Merge(patch)
    }

    pub fn api(&self) -> Api<Snapshot> {
        Api::namespaced(self.client.clone(), self.namespace())
    }
}
