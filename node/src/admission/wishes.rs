//! What a pod's spec and annotations ask for.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, VolumeMount};
use kube::ResourceExt;
use sha2::{Digest, Sha256};
use tiffin_api::{Annotations, Key};
use tiffin_proto::node::{Declared, PodRef, Settings, Terms, VolumeUse};

use crate::size::{Demand, is_sidecar};
use crate::{Node, refusals, settings};

pub struct Wishes {
    pub annotations: Annotations,
    pub demand: Demand,
    pub terms: Terms,
}

impl Wishes {
    pub async fn of_pod(node: &Node, id: &PodRef, pod: &Pod) -> Result<Self> {
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        let annotations = Annotations::of_pod(&id.name, pod.annotations())?;
        if let Some(key) = Key::ALL.iter().find(|key| pod.labels().contains_key(key.as_str())) {
            bail!("{key} is among the pod's labels, but it must be an annotation");
        }
        let has_volume = |name: &&String| spec.volumes.iter().flatten().any(|volume| volume.name == **name);
        if let Some(name) = annotations.share_volumes.iter().find(|name| !has_volume(name)) {
            bail!("{} names {name:?}, which is not among the pod's volumes", Key::ShareVolumes);
        }
        refusals::check(spec)?;
        let settings = settings::of(&node.cluster, pod, &annotations).await?;
        let mut wishes = Self::new(node, annotations, Demand::of_pod(spec)?);
        wishes.terms = Terms { settings, volumes: volume_uses(spec), containers: Some(declared(spec)), ..wishes.terms };
        Ok(wishes)
    }

    /// For a pod that was made through the CRI alone.
    pub fn of_sandbox(node: &Node, id: &PodRef, annotations: &BTreeMap<String, String>) -> Result<Self> {
        let parsed = Annotations::of_pod(&id.name, annotations)?;
        ensure!(!parsed.serves_sdk, "{} needs a pod that was made through the API server", Key::ServeSdk);
        Ok(Self::new(node, parsed, Demand::of_sandbox(annotations)?))
    }

    fn new(node: &Node, annotations: Annotations, demand: Demand) -> Self {
        let Annotations { forkable, capabilities, share_volumes, .. } = annotations.clone();
        let settings = Settings { unrestricted: capabilities.unwrap_or_default().unrestricted, ..Settings::default() };
        let terms = Terms { size: demand.least(node.capacity), settings, forkable, share_volumes, ..Terms::default() };
        Self { annotations, demand, terms }
    }
}

fn declared(spec: &PodSpec) -> Vec<Declared> {
    let declare = |container: &Container, runs_once| {
        let command = [&container.command, &container.args].map(|words| words.as_deref().unwrap_or_default());
        Declared {
            name: container.name.clone(),
            image: container.image.clone().unwrap_or_default(),
            command: hex::encode(Sha256::digest(serde_json::json!(command).to_string())),
            runs_once,
        }
    };
    let init = spec.init_containers.iter().flatten().map(|container| declare(container, !is_sidecar(container)));
    init.chain(spec.containers.iter().map(|container| declare(container, false))).collect()
}

fn volume_uses(spec: &PodSpec) -> Vec<VolumeUse> {
    let uses = spec.init_containers.iter().flatten().chain(&spec.containers).flat_map(|container| {
        let part = |mount: &VolumeMount| match &mount.sub_path_expr {
            // It is expanded with the container's own variables.
            Some(expression) => format!("/{}/{expression}", container.name),
            None => mount.sub_path.clone().unwrap_or_default(),
        };
        let mounts = container.volume_mounts.iter().flatten().map(move |it| (&it.mount_path, &it.name, part(it)));
        let devices = container.volume_devices.iter().flatten().map(|it| (&it.device_path, &it.name, String::new()));
        mounts.chain(devices).map(|(path, volume, part)| VolumeUse {
            container: container.name.clone(),
            path: Path::new("/").join(path),
            volume: volume.clone(),
            part,
        })
    });
    uses.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn containers_are_declared_with_their_kind_and_command() {
        let spec = json!({
            "initContainers": [
                {"name": "init", "command": ["a", "b"]},
                {"name": "sidecar", "command": ["a", "b"], "args": [], "restartPolicy": "Always"},
            ],
            "containers": [{"name": "joined", "command": ["a b"]}, {"name": "arguments", "args": ["a", "b"]}],
        });
        let all = declared(&serde_json::from_value(spec).unwrap());
        assert_eq!(all.iter().map(|it| it.runs_once).collect::<Vec<_>>(), [true, false, false, false]);
        assert_eq!(all.iter().map(|it| it.command == all[0].command).collect::<Vec<_>>(), [true, true, false, false]);
    }
}
