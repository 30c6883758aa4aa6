//! The rules of the CRI's checkpoint and restore calls, through the proxy and a containerd that no kubelet watches.

mod checkpoint;
mod client;
mod restore;
mod source;

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_cri::v1::CheckpointContainerRequest;
use tiffin_e2e::short_or_long;
use tokio::time::timeout;
use tonic::Code;

use self::client::{Cri, PATIENT};
use self::source::{Plan, Source, files, scratch};

#[track_caller]
fn assert_refused<T>(outcome: tonic::Result<T>, code: Code, words: &str) {
    let Err(status) = outcome else { panic!("a call succeeded that should have failed with {words:?}") };
    assert!(status.code() == code && status.message().contains(words), "{status} is not {code:?} with {words:?}");
}

/// Repeats a call with ever more time, so that the deadline falls into each of its steps, and gives its first success.
async fn sweep_deadlines<T>(
    call: impl AsyncFn(Duration) -> tonic::Result<T>,
    check_after_failure: impl AsyncFn() -> Result<()>,
) -> Result<T> {
    let first = Duration::from_millis(10);
    let mut deadline = first;
    loop {
        match call(deadline).await {
            Ok(answer) => {
                ensure!(deadline > first, "the call took no notice of its deadline");
                return Ok(answer);
            }
            Err(status) => ensure!(status.code() == Code::DeadlineExceeded && Some(deadline) < PATIENT, status),
        }
        check_after_failure().await?;
        deadline = deadline.mul_f32(short_or_long(5.0, 1.5));
    }
}

/// Drops a call as soon as a directory has a further entry.
async fn drop_once_it_adds_to<T>(directory: &str, call: impl Future<Output = tonic::Result<T>>) -> Result<()> {
    let before = files(directory)?.len();
    let mut call = pin!(call);
    while files(directory)?.len() == before {
        if let Ok(ended) = timeout(Duration::from_millis(10), &mut call).await {
            bail!("the call has ended too soon, with {:?}", ended.map(drop));
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_runc_pod_gets_containerds_own_answers() -> Result<()> {
    let (source, proxied) = Source::get().await?;
    let direct = Cri::connect("containerd").await?;
    let directory = scratch()?;
    let container = CheckpointContainerRequest {
        container_id: source.under_runc.containers[0].clone(),
        location: format!("{directory}/archive.tar"),
        timeout: 0,
    };
    let mut answers = Vec::new();
    for cri in [&direct, &proxied] {
        let mut outcomes = vec![
            cri.checkpoint_container(container.clone()).await,
            cri.checkpoint_pod(source.under_runc.checkpoint_into(&directory), None).await,
        ];
        for handler in ["runc", "", "unknown"] {
            let mut request = Plan::new("other")?.restore_from(&source.checkpoint);
            request.runtime_handler = handler.into();
            outcomes.push(cri.restore_pod(request, None).await.map(drop));
        }
        answers
            .push(Vec::from_iter(outcomes.into_iter().map(|it| it.map_err(|it| (it.code(), it.message().to_owned())))));
    }
    assert_eq!(answers[0], answers[1]);
    Ok(())
}
