//! What a pod may reach, at its start and while it runs.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::ResourceExt;
use tiffin_api::{Annotations, Capabilities};
use tiffin_proto::channel::{Channel, Reply};
use tiffin_proto::node::{PodRef, Rights};

use crate::cluster::Cluster;

const RETRY_AFTER: Duration = Duration::from_secs(5);

pub async fn granted(cluster: &Cluster, namespace: &str, annotations: &Annotations) -> Result<Rights> {
    let capabilities = match annotations.capabilities {
        Some(own) => own,
        None => Capabilities::of_namespace(cluster.namespace(namespace).await?.annotations())
            .with_context(|| format!("on namespace {namespace:?}"))?,
    };
    Ok(Rights { unrestricted: capabilities.unrestricted })
}

/// Tells a shim its pod's rights whenever they change, until the shim goes.
pub async fn watch(cluster: &Cluster, pod: &PodRef, shim: &Channel) -> io::Result<()> {
    tokio::select! {
        result = report_changes(cluster, pod, shim) => result,
        gone = shim.receive::<()>() => gone,
    }
}

async fn report_changes(cluster: &Cluster, pod: &PodRef, shim: &Channel) -> io::Result<()> {
    let mut changes = cluster.changes();
    let mut reported = None;
    loop {
        let now = match current(cluster, pod).await {
            Ok(rights) => Ok(rights),
            Err(error) if error.is::<tiffin_api::Error>() => Err(format!("{error:#}")),
            // An API server that is away changes nothing.
            Err(_) => {
                tokio::time::sleep(RETRY_AFTER).await;
                continue;
            }
        };
        if reported.as_ref() != Some(&now) {
            // An edit that cannot be understood may have been meant to revoke.
            if let Err(mistake) = &now {
                cluster.warn(pod, "InvalidAnnotation".into(), format!("{mistake}; outbound traffic is denied"));
            }
            shim.send(&Reply::Ok(now.clone().unwrap_or_default())).await?;
            reported = Some(now);
        }
        changes.changed().await.map_err(io::Error::other)?;
    }
}

async fn current(cluster: &Cluster, id: &PodRef) -> Result<Rights> {
    match cluster.pod(id).await? {
        Some(pod) => granted(cluster, &id.namespace, &Annotations::of_pod(&id.name, pod.annotations())?).await,
        None => Ok(Rights::default()),
    }
}
