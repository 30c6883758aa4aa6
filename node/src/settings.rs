//! What a pod's metadata means, at its start and while it runs.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tiffin_api::{Annotations, Capabilities, sandbox};
use tiffin_proto::channel::{Channel, Reply};
use tiffin_proto::node::{PodRef, SandboxRef, Settings};

use crate::cluster::Cluster;

const RETRY_AFTER: Duration = Duration::from_secs(5);
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

pub async fn of(cluster: &Cluster, pod: &Pod, annotations: &Annotations) -> Result<Settings> {
    let namespace = pod.namespace().unwrap_or_default();
    let capabilities = match annotations.capabilities {
        Some(own) => own,
        None => Capabilities::of_namespace(cluster.namespace(&namespace).await?.annotations())
            .with_context(|| format!("on namespace {namespace:?}"))?,
    };
    let granted = Settings {
        unrestricted: capabilities.unrestricted,
        sdk_container: default_container(pod).filter(|_| annotations.serves_sdk),
        origin: annotations.origin().map(|start| format!("{start:?}")),
        ..Settings::default()
    };
    Ok(with_owner(granted, pod))
}

/// Tells a shim its pod's settings whenever they change, until the shim goes.
pub async fn watch(cluster: &Cluster, pod: &PodRef, shim: &Channel) -> io::Result<()> {
    tokio::select! {
        result = report_changes(cluster, pod, shim) => result,
        gone = shim.receive::<()>() => gone,
    }
}

async fn report_changes(cluster: &Cluster, id: &PodRef, shim: &Channel) -> io::Result<()> {
    let (mut changes, mut reported) = (cluster.changes(), None::<(Settings, Option<String>)>);
    loop {
        let last = reported.as_ref().map(|(settings, _)| settings.clone()).unwrap_or_default();
        // An API server that is away changes nothing.
        let Ok(now) = current(cluster, id, last).await else {
            tokio::time::sleep(RETRY_AFTER).await;
            continue;
        };
        if reported.as_ref() != Some(&now) {
            if let Some(mistake) = &now.1 {
                cluster.warn(id, "InvalidAnnotation".into(), format!("{mistake}; outbound traffic is denied"));
            }
            shim.send(&Reply::Ok(&now.0)).await?;
            reported = Some(now);
        }
        changes.changed().await.map_err(io::Error::other)?;
    }
}

/// With the mistake in the annotations, if any. An edit that cannot be understood may have been meant to revoke.
async fn current(cluster: &Cluster, id: &PodRef, last: Settings) -> Result<(Settings, Option<String>)> {
    let revoked = Settings { unrestricted: false, ..last };
    let Some(pod) = cluster.pod(id).await? else { return Ok((revoked, None)) };
    match async { of(cluster, &pod, &Annotations::of_pod(&id.name, pod.annotations())?).await }.await {
        Err(error) if error.is::<tiffin_api::Error>() => Ok((with_owner(revoked, &pod), Some(format!("{error:#}")))),
        settings => Ok((settings?, None)),
    }
}

fn with_owner(settings: Settings, pod: &Pod) -> Settings {
    let sandbox = sandbox::owner_of(pod).map(|owner| SandboxRef { name: owner.name.clone(), uid: owner.uid.clone() });
    Settings { is_pooled: sandbox.is_some() && pod.labels().contains_key(sandbox::POOLED), sandbox, ..settings }
}

/// The one that `kubectl exec` takes.
fn default_container(pod: &Pod) -> Option<String> {
    let (containers, named) = (&pod.spec.as_ref()?.containers, pod.annotations().get(DEFAULT_CONTAINER));
    containers.iter().find(|it| Some(&it.name) == named).or(containers.first()).map(|it| it.name.clone())
}
