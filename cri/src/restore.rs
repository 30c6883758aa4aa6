//! `RestorePod`: an ordinary sandbox and its containers, made while the daemon expects the pod.
//!
//! The guest holds each restored container until its `StartContainer`, which needs nothing of the proxy.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use k8s_cri::v1::{ContainerMetadata, CreateContainerResponse, PodSandboxMetadata, RunPodSandboxResponse};
use tokio::sync::watch;
use tonic::{Result, Status};

use crate::call::{Caller, Outcome};
use crate::containerd::Containerd;
use crate::daemon;
use crate::messages::{
    CreateContainerRequest, RestorePodRequest, RestorePodResponse, RestoredContainer, RunPodSandboxRequest, absolute,
    distinct, metadata, refuse_options,
};
use crate::record::{ARCHIVE, RECORD, Record};

/// Enough for containerd to restart.
const REMOVAL_TRIES: u32 = 60;
const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub async fn pod(
    containerd: &Containerd,
    turns: &Turns,
    caller: Caller,
    asked: RestorePodRequest,
) -> Outcome<RestorePodResponse> {
    if !caller.awaits(containerd.is_tiffin(&asked.runtime_handler)).await? {
        return Ok(None);
    }
    caller.require_deadline()?;
    refuse_options(&asked.options)?;
    let pod: PodSandboxMetadata = metadata(&asked.config)?;
    if [&pod.name, &pod.namespace, &pod.uid].iter().any(|part| part.is_empty()) {
        return Err(Status::invalid_argument("config.metadata needs a name, a namespace and a uid"));
    }
    let names = asked.container_configs.iter().map(|config| Ok(metadata::<ContainerMetadata>(config)?.name));
    let names = names.collect::<Result<Vec<_>>>()?;
    let wanted = distinct("container_configs", &names)?;
    let (record, archive) = open(absolute("checkpoint_path", &asked.checkpoint_path)?)?;
    let present = BTreeSet::from_iter(record.containers.keys());
    if wanted != present {
        return Err(Status::invalid_argument(format!("the checkpoint has the containers {present:?}, not {wanted:?}")));
    }

    let _turn = caller.awaits(turns.take(&pod.uid)).await?;
    if let Some(id) = caller.awaits(containerd.find_sandbox(&pod)).await? {
        return Err(Status::already_exists(format!("sandbox {id} has the same name, namespace, uid and attempt")));
    }
    let expectation = caller.awaits(daemon::expect(&pod, archive)).await?;

    // No call that makes something is cancelled: containerd would go on for a while, and the removal could miss it.
    let make = async {
        let run = RunPodSandboxRequest { config: asked.config.clone(), runtime_handler: asked.runtime_handler };
        let RunPodSandboxResponse { pod_sandbox_id } = containerd.call("RunPodSandbox", run).await?;
        drop(expectation);
        let mut restored_containers = Vec::new();
        for (name, config) in names.into_iter().zip(asked.container_configs) {
            caller.check()?;
            let (pod_sandbox_id, sandbox_config) = (pod_sandbox_id.clone(), asked.config.clone());
            let create = CreateContainerRequest { pod_sandbox_id, config, sandbox_config };
            let CreateContainerResponse { container_id } = containerd.call("CreateContainer", create).await?;
            restored_containers.push(RestoredContainer { name, container_id });
        }
        compare(containerd, &record, &restored_containers).await?;
        caller.check()?;
        Ok(RestorePodResponse { pod_sandbox_id, restored_containers })
    };
    match make.await {
        Ok(restored) => Ok(Some(restored)),
        Err(failure) => Err(undo(containerd, &pod, failure).await),
    }
}

fn open(directory: &Path) -> Result<(Record, File)> {
    let open = || {
        anyhow::Ok((Record::read(directory).context(RECORD)?, File::open(directory.join(ARCHIVE)).context(ARCHIVE)?))
    };
    open()
        .map_err(|error| Status::failed_precondition(format!("{directory:?} is no checkpoint of tiffin's: {error:#}")))
}

/// Only containerd knows what an image adds to a configuration, so this has to follow the containers' creation.
async fn compare(containerd: &Containerd, record: &Record, containers: &[RestoredContainer]) -> Result<()> {
    let mut faults = Vec::new();
    for RestoredContainer { name, container_id } in containers {
        let differences = record.containers[name].differences(&containerd.container(container_id).await?.process()?);
        if !differences.is_empty() {
            faults.push(format!("container {name:?} differs from the checkpoint in: {}", differences.join(", ")));
        }
    }
    faults.is_empty().then_some(()).ok_or_else(|| Status::invalid_argument(faults.join("; ")))
}

/// The sandbox is found by its metadata, since a `RunPodSandbox` that fails or is cut off can leave one too.
async fn undo(containerd: &Containerd, pod: &PodSandboxMetadata, failure: Status) -> Status {
    let mut tries = 1..=REMOVAL_TRIES;
    while let Err(error) = containerd.remove_sandbox(pod).await {
        if tries.next().is_none() {
            let left = format!("the sandbox of pod {:?} may be left: {}", pod.name, error.message());
            eprintln!("{left}");
            return Status::new(failure.code(), format!("{}; {left}", failure.message()));
        }
        tokio::time::sleep(REMOVE_AGAIN_AFTER).await;
    }
    failure
}

/// The uids of the pods that are being restored. A retry waits, so that the clean-up before it cannot take its sandbox.
#[derive(Default)]
pub struct Turns(watch::Sender<HashSet<String>>);

struct Turn<'a>(&'a Turns, &'a str);

impl Turns {
    async fn take<'a>(&'a self, uid: &'a str) -> Result<Turn<'a>> {
        let mut changes = self.0.subscribe();
        while !self.0.send_if_modified(|taken| taken.insert(uid.into())) {
            changes.changed().await.map_err(|error| Status::internal(error.to_string()))?;
        }
        Ok(Turn(self, uid))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.0.send_if_modified(|taken| taken.remove(self.1));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_a_restore_of_the_same_pod_waits_its_turn() {
        let turns = Turns::default();
        let first = turns.take("a").await.unwrap();
        let mut second = Box::pin(turns.take("a"));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(turns.take("b").now_or_never().is_some());
        assert!(second.as_mut().now_or_never().is_none());
        drop(first);
        assert!(second.now_or_never().is_some());
    }
}
