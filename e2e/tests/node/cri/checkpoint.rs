//! `CheckpointPod` and `CheckpointContainer`.

use std::fs;

use anyhow::{Result, ensure};
use k8s_cri::v1::CheckpointContainerRequest;
use tonic::Code::{DeadlineExceeded, FailedPrecondition, InvalidArgument, NotFound};

use super::client::{CheckpointPodRequest, PATIENT};
use super::source::{Source, files, scratch};
use super::{assert_refused, drop_once_it_adds_to, sweep_deadlines};
use crate::world::until;

fn check_is_empty(directory: &str) -> Result<()> {
    let left = files(directory)?;
    ensure!(left.is_empty(), "these are left: {left:?}");
    Ok(())
}

#[tokio::test]
async fn a_checkpoint_is_two_files_that_only_root_can_read() -> Result<()> {
    let (source, _) = Source::get().await?;
    let modes =
        Vec::from_iter(files(&source.checkpoint)?.into_iter().map(|(name, (mode, ..))| format!("{name} {mode:o}")));
    assert_eq!(modes, ["containers.json 600", "pod.tar 600"]);
    Ok(())
}

#[tokio::test]
async fn a_call_without_a_deadline_or_with_an_option_is_refused() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    let mut request = source.pod.checkpoint_into(&directory);
    assert_refused(cri.checkpoint_pod(request.clone(), None).await, InvalidArgument, "no deadline");
    request.options.insert("leave-running".into(), "true".into());
    assert_refused(cri.checkpoint_pod(request, PATIENT).await, InvalidArgument, r#""leave-running" is unknown"#);
    check_is_empty(&directory)
}

#[tokio::test]
async fn ids_must_be_given_once_and_name_running_containers_of_the_pod() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    let (request, main) = (source.pod.checkpoint_into(&directory), &*source.pod.containers[0]);
    for (ids, code, words) in [
        (&[][..], InvalidArgument, "is empty"),
        (&[main, ""], InvalidArgument, "names no container"),
        (&[main, main], InvalidArgument, "twice"),
        (&[main, &main[..12]], InvalidArgument, "twice"),
        (&[main, "absent"], NotFound, "absent"),
        (&[main, &source.under_runc.containers[0]], InvalidArgument, "is not in sandbox"),
        (&[main, &source.unstarted], FailedPrecondition, "is not running"),
    ] {
        let container_ids = ids.iter().map(|&id| id.into()).collect();
        assert_refused(
            cri.checkpoint_pod(CheckpointPodRequest { container_ids, ..request.clone() }, PATIENT).await,
            code,
            words,
        );
    }
    let request = CheckpointPodRequest { pod_sandbox_id: "absent".into(), ..request };
    assert_refused(cri.checkpoint_pod(request, PATIENT).await, NotFound, "sandbox");
    check_is_empty(&directory)
}

#[tokio::test]
async fn the_directory_must_be_absolute_exist_and_be_empty() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    fs::write(format!("{directory}/.mine"), "")?;
    let before = files(&directory)?;
    for (path, code, words) in [
        (directory[1..].to_owned(), InvalidArgument, "absolute"),
        (format!("{directory}/absent"), FailedPrecondition, "No such file"),
        (format!("{directory}/.mine"), FailedPrecondition, "Not a directory"),
        (directory.clone(), FailedPrecondition, "not empty"),
    ] {
        assert_refused(cri.checkpoint_pod(source.pod.checkpoint_into(&path), PATIENT).await, code, words);
    }
    assert_eq!(files(&directory)?, before);
    Ok(())
}

#[tokio::test]
async fn a_missed_deadline_leaves_the_directory_empty_and_the_pod_running() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let parent = scratch()?;
    let directory = format!("{parent}/checkpoint");
    fs::create_dir(&directory)?;
    let checkpoint = async |deadline| cri.checkpoint_pod(source.pod.checkpoint_into(&directory), Some(deadline)).await;
    // A tick may have been on its way.
    sweep_deadlines(checkpoint, async || check_is_empty(&directory).and(source.pod.await_ticks(2).await)).await?;
    assert_eq!(Vec::from_iter(files(&parent)?.into_keys()), ["checkpoint"]);
    source.pod.await_ticks(2).await
}

#[tokio::test]
async fn a_call_that_is_dropped_while_it_writes_leaves_nothing_and_the_pod_running() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    drop_once_it_adds_to(&directory, cri.checkpoint_pod(source.pod.checkpoint_into(&directory), PATIENT)).await?;
    until("the directory is empty", async || Ok(files(&directory)?.is_empty())).await?;
    source.pod.await_ticks(2).await
}

#[tokio::test]
async fn a_containers_archive_needs_a_running_container_and_a_place_for_a_file() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    let (main, file) = (&*source.pod.containers[0], &*format!("{directory}/archive.tar"));
    for (container, location, timeout, code, words) in [
        ("absent", file, 0, NotFound, "absent"),
        (&source.unstarted, file, 0, FailedPrecondition, "is not running"),
        (main, file, -1, InvalidArgument, "negative"),
        (main, "archive.tar", 0, InvalidArgument, "absolute"),
        (main, &directory, 0, InvalidArgument, "not a regular file"),
        (main, &format!("{directory}/absent/archive.tar"), 0, FailedPrecondition, "No such file"),
    ] {
        let request = CheckpointContainerRequest { container_id: container.into(), location: location.into(), timeout };
        assert_refused(cri.checkpoint_container(request).await, code, words);
    }
    check_is_empty(&directory)
}

#[tokio::test]
async fn a_containers_timeout_keeps_the_file_that_was_there() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let directory = scratch()?;
    let (container_id, location) = (source.pod.containers[0].clone(), format!("{directory}/archive.tar"));
    fs::write(&location, "older")?;
    let before = files(&directory)?;
    let stalled = source.pod.stall_shim()?;
    let outcome = cri.checkpoint_container(CheckpointContainerRequest { container_id, location, timeout: 1 }).await;
    drop(stalled);
    assert_refused(outcome, DeadlineExceeded, "time is up");
    assert_eq!(files(&directory)?, before);
    source.pod.await_ticks(2).await
}
