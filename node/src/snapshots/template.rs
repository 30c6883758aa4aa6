//! The pod that a snapshot was taken of, as JSON.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;

/// It has to fit the Snapshot's status.
const MAX_BYTES: usize = 512 << 10;

pub fn of(pod: &Pod) -> Result<String> {
    let ObjectMeta { labels, annotations, .. } = pod.metadata.clone();
    let spec = pod.spec.clone().map(|spec| PodSpec { ephemeral_containers: None, ..spec });
    let metadata = Some(ObjectMeta { labels, annotations, ..Default::default() });
    let json = serde_json::to_string(&PodTemplateSpec { metadata, spec })?;
    parse(&json).map(|_| json)
}

pub fn parse(json: &str) -> Result<PodTemplateSpec> {
    ensure!(json.len() <= MAX_BYTES, "its pod's spec is larger than {} KiB", MAX_BYTES >> 10);
    serde_json::from_str(json).context("its pod's spec is damaged")
}
