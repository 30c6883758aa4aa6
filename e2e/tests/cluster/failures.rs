//! A pod whose monitor or shim dies.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{BUSYBOX, Pod, Spec, container, node, scenario, short_or_long};

fn kill(pid: u32) -> Result<()> {
    node::sh(&format!("kill -KILL {pid}")).map(drop)
}

/// Kills a part of a job while its main container runs, and in the long form its init container too.
fn a_job_fails_when_it_loses(name: &str, part: fn(&Pod) -> Result<u32>) -> Result<()> {
    scenario(name, |namespace| {
        let initialising =
            Spec::idle("init").with("initContainers", json!([container("init", BUSYBOX, &["sleep", "86400"])]));
        let phases = [(Spec::idle("main"), "containerStatuses"), (initialising, "initContainerStatuses")];
        for (spec, statuses) in phases.into_iter().take(short_or_long(1, 2)) {
            let pod = namespace.submit(spec)?;
            pod.await_status("run", |status| status[statuses][0]["state"].get("running").map(drop))?;
            kill(part(&pod)?)?;
            let status = pod.ended()?;
            let code = status[statuses][0]["state"]["terminated"]["exitCode"].as_i64();
            assert!(status["phase"] == "Failed" && code.is_some_and(|code| code != 0), "{status}");

            let began = Instant::now();
            pod.delete()?;
            assert!(began.elapsed() < Duration::from_secs(30), "the deletion took {:?}", began.elapsed());
        }
        Ok(())
    })
}

#[test]
fn o1_a_job_whose_monitor_is_killed_fails_and_leaves_nothing() -> Result<()> {
    a_job_fails_when_it_loses("o1-monitor", |pod| pod.monitor_pid())
}

#[test]
fn o1_a_job_whose_shim_is_killed_fails_and_leaves_nothing() -> Result<()> {
    a_job_fails_when_it_loses("o1-shim", |pod| pod.shim_pid())
}

#[test]
fn o1_a_clone_whose_vm_died_does_not_fork_again() -> Result<()> {
    scenario("o1-clone", |namespace| {
        let source = namespace.start(Spec::idle("source").with("restartPolicy", "Always"))?;
        source.sh("echo kept >/dev/shm/note")?;
        let clone = source.fork("clone")?;
        kill(clone.monitor_pid()?)?;
        clone.event("the pod's VM died")?;
        clone.event("this clone's VM was lost")?;
        clone
            .await_status("stop running", |status| (status["containerStatuses"][0]["ready"] == false).then_some(()))?;
        assert_eq!(clone.status()?["containerStatuses"][0]["restartCount"], 0);
        assert_eq!(source.sh("cat /dev/shm/note")?, "kept");
        Ok(())
    })
}
