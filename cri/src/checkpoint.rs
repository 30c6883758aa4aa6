//! `CheckpointContainer` and `CheckpointPod`. Their files remove themselves unless the call succeeds.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use k8s_cri::v1::CheckpointContainerRequest;
use tempfile::{Builder, NamedTempFile};
use tonic::{Result, Status};

use crate::call::{Caller, Outcome};
use crate::containerd::{Containerd, Sandbox};
use crate::daemon;
use crate::messages::{CheckpointPodRequest, absolute, distinct, refuse_options};
use crate::record::{ARCHIVE, RECORD, Record};

/// The archive holds the container's whole pod, since they are one VM.
pub async fn container(containerd: &Containerd, mut caller: Caller, asked: CheckpointContainerRequest) -> Outcome<()> {
    let container = caller.awaits(containerd.container(&asked.container_id)).await?;
    let Some(sandbox) = caller.awaits(containerd.tiffin_sandbox(&container.sandbox_id)).await? else { return Ok(None) };
    match u64::try_from(asked.timeout) {
        Ok(0) => {}
        Ok(seconds) => caller.limit(Duration::from_secs(seconds)),
        Err(_) => return Err(Status::invalid_argument(format!("timeout is {}, which is negative", asked.timeout))),
    }
    let location = absolute("location", &asked.location)?;
    let is_replaceable = fs::symlink_metadata(location).map_or(true, |present| present.is_file());
    let Some(directory) = location.parent().filter(|_| is_replaceable && !asked.location.ends_with('/')) else {
        return Err(Status::invalid_argument(format!("location {location:?} is not a regular file")));
    };
    container.require_running()?;

    let failed = cannot_write(directory);
    let archive = Builder::new().prefix(".tiffin-").tempfile_in(directory).map_err(&failed)?;
    caller.awaits(write_archive(&sandbox, None, &archive)).await?;
    caller.check()?;
    archive.persist(location).map_err(|error| cannot_write(location)(error.error))?;
    sync(directory).map(Some).map_err(failed)
}

pub async fn pod(containerd: &Containerd, caller: Caller, asked: CheckpointPodRequest) -> Outcome<()> {
    let Some(sandbox) = caller.awaits(containerd.tiffin_sandbox(&asked.pod_sandbox_id)).await? else { return Ok(None) };
    caller.require_deadline()?;
    refuse_options(&asked.options)?;
    let directory = empty_directory(&asked.output_path)?;
    let record = caller.awaits(describe(containerd, &sandbox, &asked.container_ids)).await?;

    let failed = cannot_write(directory);
    // Each is made under its own name, so the second of two calls for one directory fails here.
    let create = |name: &str| Builder::new().prefix(name).rand_bytes(0).tempfile_in(directory).map_err(&failed);
    let mut archive = create(ARCHIVE)?;
    caller.awaits(write_archive(&sandbox, Some(record.containers.keys().cloned().collect()), &archive)).await?;
    // The record comes last, so that what a crash leaves is not taken for a checkpoint.
    let mut file = create(RECORD)?;
    let mut write_record = || {
        file.write_all(&serde_json::to_vec_pretty(&record)?)?;
        file.as_file().sync_all()?;
        sync(directory)
    };
    write_record().map_err(&failed)?;
    caller.check()?;
    archive.disable_cleanup(true);
    file.disable_cleanup(true);
    Ok(Some(()))
}

fn empty_directory(path: &str) -> Result<&Path> {
    let directory = absolute("output_path", path)?;
    let fault = match fs::read_dir(directory).map(|mut entries| entries.next()) {
        Ok(None) => return Ok(directory),
        Ok(Some(_)) => "it is not empty".into(),
        Err(error) => error.to_string(),
    };
    Err(Status::failed_precondition(format!("output_path {path:?} must be an empty directory: {fault}")))
}

async fn describe(containerd: &Containerd, sandbox: &Sandbox, ids: &[String]) -> Result<Record> {
    if !sandbox.is_ready {
        return Err(Status::failed_precondition(format!("sandbox {} is not running", sandbox.id)));
    }
    let (mut full_ids, mut containers) = (Vec::new(), BTreeMap::new());
    for id in distinct("container_ids", ids)? {
        let container = containerd.container(id).await?;
        if container.sandbox_id != sandbox.id {
            return Err(Status::invalid_argument(format!("container {id} is not in sandbox {}", sandbox.id)));
        }
        container.require_running()?;
        containers.insert(container.name.clone(), container.process()?);
        full_ids.push(container.id);
    }
    // containerd also takes the beginning of an id.
    distinct("container_ids", &full_ids)?;
    Ok(Record::new(containers))
}

async fn write_archive(sandbox: &Sandbox, containers: Option<Vec<String>>, archive: &NamedTempFile) -> Result<()> {
    let failed = cannot_write(archive.path());
    daemon::checkpoint(&sandbox.metadata, containers, archive.as_file().try_clone().map_err(&failed)?).await?;
    archive.as_file().sync_all().map_err(failed)
}

fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Status {
    move |error| Status::failed_precondition(format!("cannot write the checkpoint to {path:?}: {error}"))
}
