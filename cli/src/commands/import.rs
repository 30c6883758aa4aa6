//! The first half of `kubectl tiffin restore --from`: from a file to a Snapshot.

use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tiffin_api::Snapshot;
use tiffin_api::snapshot::Source;
use tokio::fs::File;

use super::new_snapshot;
use crate::exec::Job;
use crate::pod;
use crate::screen::qualified_name;
use crate::session::Session;

pub fn is_imported(snapshot: &Snapshot) -> bool {
    matches!(snapshot.spec.source, Source::Upload(_))
}

/// With the pod that the file describes.
pub fn open(path: &Path) -> Result<(File, Pod)> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut file = std::fs::File::open(path)?;
    let template = tiffin_store::describe(&mut file)?.template.context(pod::NO_TEMPLATE)?;
    file.rewind()?;
    Ok((file.into(), pod::from_template(serde_json::from_str(&template).context("its pod spec is malformed")?)?))
}

/// Sends the file to a node on which `pod` could run.
pub async fn upload(session: &Session, mut file: File, pod: &Pod, ttl: Option<String>) -> Result<Snapshot> {
    let carrier = session.start_carrier(pod).await?;
    let snapshot = new_snapshot(None, &pod.name_any(), Source::Upload(carrier.name_any()), ttl);
    let has_node = |snapshot: &Snapshot| snapshot.status.as_ref().is_some_and(|status| status.source.is_some());
    let snapshot = session.until_snapshot(session.create(&snapshot).await?, has_node).await?;

    // The node's verdict ends the wait too, since a stream that nobody reads may never fail.
    let mut verdict = std::pin::pin!(session.stored(snapshot.clone()));
    let stored = tokio::select! {
        stored = &mut verdict => stored?,
        sent = session.exec(&carrier, &snapshot, Job::Import(&mut file)) => {
            sent?;
            verdict.await?
        }
    };
    session.keep(&stored);
    session.screen.note(&format!("imported as {}", qualified_name(&stored)));
    session.remove_carrier(&carrier).await?;
    Ok(stored)
}
