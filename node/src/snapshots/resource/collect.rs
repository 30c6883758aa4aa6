//! Mends what has come apart between the store and the Snapshot resources.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use kube::ResourceExt;
use tiffin_api::snapshot::Phase;

use super::{conclude, id, is_deleted, namespace};
use crate::Node;
use crate::snapshots::work::blocking;

/// Removes the data that no Snapshot names, and fails the Snapshots whose data is gone.
pub async fn collect(node: &Node) -> Result<()> {
    // In this order, a Snapshot that is being written shows as neither.
    let (resources, store) = (node.cluster.cached_snapshots(), node.snapshots.store.clone());
    let mut stored = blocking(move || store.collect().and_then(|()| store.list())).await?;
    let ids: HashSet<_> = stored.iter().map(|(_, id)| id.clone()).collect();
    for lost in resources.iter().filter(|it| it.phase().0 == Phase::Stored && !is_deleted(it) && !ids.contains(&id(it)))
    {
        let now = node.cluster.cached_snapshot(&namespace(lost), &lost.name_any());
        if now.is_some_and(|now| !is_deleted(&now)) {
            conclude(node, lost, &Err(anyhow!("its data is missing from the node's disk"))).await?;
        }
    }
    let named: HashSet<_> = resources.iter().map(|resource| id(resource)).collect();
    stored.retain(|(_, id)| !named.contains(id));
    if !stored.is_empty() {
        // The cache may lag, so the API server has the last word.
        let named: HashSet<_> = node.cluster.fetch_snapshot_uids().await?.into_iter().collect();
        for (namespace, id) in stored.iter().filter(|(_, id)| !named.contains(id)) {
            if let Some(_claim) = node.snapshots.claims.claim(id) {
                node.snapshots.remove(namespace, id).await?;
            }
        }
    }
    Ok(())
}
