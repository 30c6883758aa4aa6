//! `RestorePod`, and the `StartContainer` calls after it.

use std::fs;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use k8s_cri::v1::*;
use tiffin_e2e::short_or_long;
use tonic::Code::{AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, Unknown};

use super::client::{Cri, PATIENT, RestorePodRequest};
use super::source::{CONTAINERS, Plan, Source, memory_limit, scratch, task_directory};
use super::{assert_refused, drop_once_it_adds_to, sweep_deadlines};
use crate::world::until;

async fn check_nothing_is_left(source: &Source, cri: &Cri) -> Result<()> {
    let left = source.leftovers(cri).await?;
    ensure!(left.is_empty(), "these are left: {left:?}");
    source.check_checkpoint_is_untouched()
}

fn security(config: &mut ContainerConfig) -> &mut LinuxContainerSecurityContext {
    config.linux.get_or_insert_default().security_context.get_or_insert_default()
}

#[tokio::test]
async fn nothing_runs_before_its_own_start_and_then_each_goes_on_from_the_checkpoint() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let plan = Plan::new("held")?;
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let began = now();
    let restored = cri.restore_pod(plan.restore_from(&source.checkpoint), PATIENT).await?;
    assert_eq!(Vec::from_iter(restored.restored_containers.iter().map(|it| &it.name)), CONTAINERS);

    for container in restored.restored_containers.iter().rev() {
        let (name, id) = (&container.name, &container.container_id);
        source.pod.await_ticks(3).await?;
        assert_eq!(cri.status(id).await?.state(), ContainerState::ContainerCreated);
        let started = now();
        cri.start(id).await?;
        plan.await_ticks(name, 2).await?;

        // Had it run, it would have ticked meanwhile, or counted beyond the source's ticks before the checkpoint.
        let (ticks, sources) = (plan.ticks(name), source.pod.plan.ticks(name));
        assert!(ticks.iter().all(|tick| tick.time <= began || tick.time + 1 >= started), "{ticks:?} before {started}");
        assert!((2..=source.ticks_at_checkpoint + 2).contains(&ticks[0].count), "{ticks:?}");
        assert_eq!(ticks[0].secret, sources[0].secret);
    }
    cri.remove(&restored.pod_sandbox_id).await?;
    check_nothing_is_left(&source, &cri).await
}

#[tokio::test]
async fn a_missed_deadline_leaves_nothing_and_then_new_labels_mounts_resources_and_logs_apply() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let mut plan = Plan::new("new")?;
    plan.containers[0].linux.get_or_insert_default().resources = memory_limit(64 << 20);
    plan.containers[0].log_path = "elsewhere.log".into();
    let restore = async |deadline| cri.restore_pod(plan.restore_from(&source.checkpoint), Some(deadline)).await;
    let restored = sweep_deadlines(restore, async || check_nothing_is_left(&source, &cri).await).await?;

    let request = PodSandboxStatusRequest { pod_sandbox_id: restored.pod_sandbox_id.clone(), verbose: false };
    let sandbox = cri.runtime().pod_sandbox_status(request).await?.into_inner().status.unwrap_or_default();
    let main = cri.status(&restored.restored_containers[0].container_id).await?;
    for given in [sandbox.labels, sandbox.annotations, main.labels, main.annotations] {
        assert_eq!(given, plan.sandbox.labels);
    }
    cri.start(&main.id).await?;
    let seen = cri.sh(&main.id, "echo $(hostname) $(cat /data/pod /sys/fs/cgroup/memory.max)").await?;
    assert_eq!(seen, format!("new new{}\n", 64 << 20));
    plan.await_ticks("elsewhere", 1).await?;
    cri.remove(&restored.pod_sandbox_id).await?;
    check_nothing_is_left(&source, &cri).await
}

#[tokio::test]
async fn a_bad_request_is_refused_before_anything_is_made() -> Result<()> {
    type Change = fn(&mut RestorePodRequest);
    let (source, cri) = Source::get().await?;
    let good = Plan::new("bad")?.restore_from(&source.checkpoint);
    assert_refused(cri.restore_pod(good.clone(), None).await, InvalidArgument, "no deadline");
    let changes: [(Change, _, _); _] = [
        (|it| it.options = [("tcp-close".into(), String::new())].into(), InvalidArgument, r#""tcp-close" is unknown"#),
        (|it| it.config = None, InvalidArgument, "config.metadata"),
        (|it| it.container_configs.clear(), InvalidArgument, "is empty"),
        (|it| it.container_configs[0].metadata = None, InvalidArgument, "names no container"),
        (|it| it.container_configs.extend_from_within(..1), InvalidArgument, r#""main" twice"#),
        (|it| it.container_configs.truncate(1), InvalidArgument, r#"has the containers {"main", "side"}"#),
        (|it| it.container_configs[1].metadata.get_or_insert_default().name += "2", InvalidArgument, "side2"),
        (|it| it.checkpoint_path = "checkpoint".into(), InvalidArgument, "absolute"),
        (|it| it.checkpoint_path += "/..", FailedPrecondition, "is no checkpoint"),
    ];
    for (change, code, words) in changes {
        let mut request = good.clone();
        change(&mut request);
        assert_refused(cri.restore_pod(request, PATIENT).await, code, words);
    }
    let twin = source.pod.plan.restore_from(&source.checkpoint);
    assert_refused(cri.restore_pod(twin, PATIENT).await, AlreadyExists, &source.pod.id);
    source.pod.await_ticks(2).await?;
    check_nothing_is_left(&source, &cri).await
}

#[tokio::test]
async fn each_mismatch_is_named_and_leaves_nothing() -> Result<()> {
    type Change = fn(&mut [ContainerConfig]);
    let (source, cri) = Source::get().await?;
    let mismatches: [(Change, _); _] = [
        (|it| it[0].image.get_or_insert_default().image = "lab.test/pause:latest".into(), "image"),
        (|it| it[0].command[0] = "ash".into(), "command or args"),
        (|it| it[0].working_dir = "/tmp".into(), "working directory"),
        (|it| it[0].envs[0].value = "second".into(), r#""TOKEN""#),
        (|it| security(&mut it[0]).run_as_user = Some(Int64Value { value: 1000 }), "user"),
        (|it| security(&mut it[0]).supplemental_groups.push(1000), "groups"),
        (
            |it| security(&mut it[0]).capabilities.get_or_insert_default().drop_capabilities.push("ALL".into()),
            "capabilities",
        ),
        (|it| security(&mut it[0]).readonly_rootfs = true, "readonly_rootfs"),
        (|it| it[1].args[0] += " ", r#""side" differs from the checkpoint in: command or args"#),
    ];
    for together in mismatches.chunks(short_or_long(mismatches.len(), 1)) {
        let mut plan = Plan::new("mismatch")?;
        together.iter().for_each(|(change, _)| change(&mut plan.containers));
        let outcome = cri.restore_pod(plan.restore_from(&source.checkpoint), PATIENT).await.map(drop);
        together.iter().for_each(|(_, words)| assert_refused(outcome.clone(), InvalidArgument, words));
        check_nothing_is_left(&source, &cri).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_damaged_archive_or_an_unknown_handler_is_refused() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let (plan, cut) = (Plan::new("damaged")?, scratch()?);
    fs::copy(format!("{}/containers.json", source.checkpoint), format!("{cut}/containers.json"))?;
    fs::write(format!("{cut}/pod.tar"), &fs::read(format!("{}/pod.tar", source.checkpoint))?[..100_000])?;
    assert_refused(cri.restore_pod(plan.restore_from(&cut), PATIENT).await, Unknown, "cannot read the checkpoint");

    let request =
        RestorePodRequest { runtime_handler: "tiffin-absent".into(), ..plan.restore_from(&source.checkpoint) };
    assert_refused(cri.restore_pod(request, PATIENT).await, Unknown, "tiffin-absent");
    check_nothing_is_left(&source, &cri).await
}

#[tokio::test]
#[ignore = "long"]
async fn a_call_that_is_dropped_while_its_sandbox_starts_leaves_nothing() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let request = Plan::new("dropped")?.restore_from(&source.checkpoint);
    drop_once_it_adds_to(&task_directory(), cri.restore_pod(request, PATIENT)).await?;
    until("all is removed", async || Ok(source.leftovers(&cri).await?.is_empty())).await?;
    source.check_checkpoint_is_untouched()
}

#[tokio::test]
#[ignore = "long"]
async fn a_container_that_cannot_be_created_takes_the_others_with_it() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let mut plan = Plan::new("unpulled")?;
    plan.containers[1].image.get_or_insert_default().image = "lab.test/absent:latest".into();
    assert_refused(cri.restore_pod(plan.restore_from(&source.checkpoint), PATIENT).await, NotFound, "lab.test/absent");
    check_nothing_is_left(&source, &cri).await
}

#[tokio::test]
#[ignore = "long"]
async fn a_checkpoint_of_some_containers_restores_only_those() -> Result<()> {
    let (source, cri) = Source::get().await?;
    let mut request = source.pod.checkpoint_into(&scratch()?);
    request.container_ids.truncate(1);
    cri.checkpoint_pod(request.clone(), PATIENT).await?;

    let mut plan = Plan::new("part")?;
    assert_refused(cri.restore_pod(plan.restore_from(&request.output_path), PATIENT).await, InvalidArgument, "side");
    plan.containers.truncate(1);
    let restored = cri.restore_pod(plan.restore_from(&request.output_path), PATIENT).await?;
    cri.start(&restored.restored_containers[0].container_id).await?;
    plan.await_ticks("main", 1).await?;
    assert_eq!(plan.ticks("main")[0].secret, source.pod.plan.ticks("main")[0].secret);
    cri.remove(&restored.pod_sandbox_id).await?;
    source.pod.await_ticks(2).await
}
