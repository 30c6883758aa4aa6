//! A pod that runs nothing, and only gives a file a way to or from a node.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use tiffin_proto::builtin::WAIT;

use crate::session::Session;

/// Ends a carrier whose client had no timeout, and was killed.
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);

impl Session {
    /// Starts a carrier where `model` could run.
    pub(crate) async fn start_carrier(&self, model: &Pod) -> Result<Pod> {
        let life = self.timeout.unwrap_or(LONGEST_LIFE);
        self.ready(self.create(&carrier(model, life)?).await?, |_| {}).await
    }

    /// Waits until its room on the node is free.
    pub(crate) async fn remove_carrier(&self, carrier: &Pod) -> Result<()> {
        self.screen.progress(format!("deleting pod/{}", carrier.name_any()));
        self.api::<Pod>().delete(&carrier.name_any(), &Default::default()).await?;
        self.gone(carrier).await
    }
}

/// The kubelet wants an image, though none of it runs. The model's resources suit the namespace's quota and limits.
fn carrier(model: &Pod, life: Duration) -> Result<Pod> {
    let spec = model.spec.as_ref().context("the pod has no spec")?;
    let first = spec.containers.first().context("the pod has no container")?;
    let container = json!({
        "name": "carrier",
        "image": first.image,
        "imagePullPolicy": first.image_pull_policy,
        "command": [WAIT],
        "resources": first.resources,
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
            "runAsUser": 65534,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    Ok(serde_json::from_value(json!({
        "metadata": {"generateName": "tiffin-carrier-", "annotations": {"tiffin.dev/capabilities": ""}},
        "spec": {
            "runtimeClassName": spec.runtime_class_name,
            "affinity": spec.affinity,
            "tolerations": spec.tolerations,
            "imagePullSecrets": spec.image_pull_secrets,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": life.as_secs().clamp(1, i32::MAX as u64),
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        },
    }))?)
}
