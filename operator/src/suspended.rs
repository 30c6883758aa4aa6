//! The Snapshots that are suspended states of Sandboxes.

use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;
use tiffin_api::sandbox;
use tiffin_api::snapshot::Phase;

use crate::object::Object;

/// A state that has been resumed stays until the next is stored, which shares its chunks without reading them.
pub async fn tidy(object: &mut Object) -> kube::Result<()> {
    let state = &object.snapshot;
    let Some(uid) = state.labels().get(sandbox::UID).filter(|_| state.is_suspended_state()) else { return Ok(()) };
    if object.status().set_aside.is_some() {
        return object.patch_metadata(json!({"ownerReferences": null, "labels": {sandbox::UID: null}})).await;
    }
    if state.phase().0 == Phase::Stored && state.spent_by().is_none() {
        for other in object.api().list(&ListParams::default().labels(&format!("{}={uid}", sandbox::UID))).await? {
            let is_over = other.spent_by().is_some() && other.creation_timestamp() <= state.creation_timestamp();
            let other = Object::new(object.client.clone(), other);
            if is_over && other.snapshot.uid() != state.uid() && other.status().set_aside.is_none() {
                other.delete().await?;
            }
        }
    }
    Ok(())
}
