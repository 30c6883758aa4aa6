//! Decides how a pod starts, or why it does not.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, VolumeMount};
use kube::ResourceExt;
use sha2::{Digest, Sha256};
use tiffin_api::{Annotations, Key};
use tiffin_proto::monitor::Size;
use tiffin_proto::node::{self, Admission, Declared, Origin, PodRef, VolumeUse};

use crate::size::{Demand, is_sidecar};
use crate::{Node, refusals, rights, source};

/// The kubelet sets this on each of its pods, to `api` unless the pod is static.
const CONFIG_SOURCE: &str = "kubernetes.io/config.source";

pub async fn admit(node: &Node, asked: &node::Pod) -> Result<Admission> {
    let annotations: BTreeMap<_, _> = asked.annotations.iter().cloned().collect();
    let config_source = annotations.get(CONFIG_SOURCE);
    let in_api = config_source.is_some_and(|source| source == "api") || node.cluster.cached(&asked.pod).is_some();
    let (admission, size) = if in_api {
        let pod = node.cluster.pod(&asked.pod).await?.context("the pod is no longer in the API server")?;
        from_api(node, &asked.pod, &pod).await?
    } else {
        from_containerd(node, &asked.pod, &annotations).await?
    };
    // Only the kubelet starts a pod again by itself.
    if in_api || config_source.is_some() {
        node.ledger.admit(&asked.pod.uid, size)?;
    }
    Ok(admission)
}

/// The spec is read afresh, since the kubelet may have seen a resize before this daemon's watch.
pub async fn resize(node: &Node, id: &PodRef, outside_the_api: Demand) -> Result<Size> {
    let pod = match node.cluster.cached(id) {
        Some(_) => node.cluster.fetch_by_name(&id.namespace, &id.name).await?,
        None => None,
    };
    let size = match pod.as_ref().and_then(|pod| pod.spec.as_ref()) {
        Some(spec) => Demand::of_pod(spec)?.size(node.capacity),
        None => outside_the_api.least(node.capacity),
    };
    node.ledger.resize(&id.uid, size).map(|()| size)
}

async fn from_api(node: &Node, id: &PodRef, pod: &Pod) -> Result<(Admission, Option<Size>)> {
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
    let rights = rights::granted(&node.cluster, &id.namespace, &annotations).await?;
    let demand = Demand::of_pod(spec)?;
    let (origin, size) = match annotations.fork_from {
        Some(name) => {
            refuse_second_fork(node, id, &name)?;
            let source = source::find(node, id, &name).await?;
            let size = source.uid().and_then(|uid| node.ledger.size(&uid));
            let fits = size.map_or(Ok(()), |size| demand.check_holds(size));
            fits.and_then(|()| source.spec.iter().try_for_each(|source| refusals::check_clone(source, spec)))
                .with_context(|| format!("cannot fork pod {name:?}"))?;
            let size = size.map(|size| Size { memory: size.memory.max(demand.least(node.capacity).memory), ..size });
            (Origin::Fork { name, uid: source.uid() }, size)
        }
        None => from_template(node, demand).await?,
    };
    let admission = Admission {
        origin,
        size: demand.least(node.capacity),
        unrestricted: rights.unrestricted,
        forkable: annotations.forkable,
        share_volumes: annotations.share_volumes,
        volumes: volume_uses(spec),
        containers: Some(declared(spec)),
    };
    Ok((admission, size))
}

async fn from_containerd(
    node: &Node,
    id: &PodRef,
    all: &BTreeMap<String, String>,
) -> Result<(Admission, Option<Size>)> {
    let Annotations { fork_from, forkable, capabilities, share_volumes } = Annotations::of_pod(&id.name, all)?;
    let demand = Demand::of_sandbox(all)?;
    let (origin, size) = match fork_from {
        Some(name) => {
            refuse_second_fork(node, id, &name)?;
            (Origin::Fork { name, uid: None }, None)
        }
        None => from_template(node, demand).await?,
    };
    let unrestricted = capabilities.unwrap_or_default().unrestricted;
    let (least, volumes) = (demand.least(node.capacity), Vec::new());
    Ok((Admission { origin, size: least, unrestricted, forkable, share_volumes, volumes, containers: None }, size))
}

async fn from_template(node: &Node, demand: Demand) -> Result<(Origin, Option<Size>)> {
    let size = demand.size(node.capacity);
    Ok((Origin::Template(node.templates.get(size).await?), Some(size)))
}

fn refuse_second_fork(node: &Node, id: &PodRef, source: &str) -> Result<()> {
    ensure!(
        !node.ledger.has_started(&id.uid),
        "this clone's VM was lost, and it does not fork pod {source:?} a second time; create the pod anew to fork again"
    );
    Ok(())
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
