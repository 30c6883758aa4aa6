//! Probes, and the ways in which a container ends without being asked.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tiffin_e2e::{Pod, Spec, check_together, eventually, node, scenario, shell, short_or_long};

const TOUCH_512_MIB: &str = "exec dd if=/dev/zero of=/dev/null bs=512M count=1";

fn hog(name: &str, script: &str) -> Value {
    shell(name, script, json!({"resources": {"limits": {"memory": "128Mi"}}}))
}

fn expect_oom_kill(pod: &Pod, container: &str) -> Result<()> {
    let end = pod.await_end_of(container)?;
    ensure!(end["reason"] == "OOMKilled" && end["exitCode"] == 137, "container {container} ended as {end}");
    Ok(())
}

#[test]
fn p5_each_kind_of_probe_is_obeyed_and_a_hog_dies_alone() -> Result<()> {
    scenario("health", |namespace| {
        let probe = |kind: &str, target: Value, failures: u32| json!({kind: target, "periodSeconds": 2, "timeoutSeconds": 60, "failureThreshold": failures});
        let spec = Spec::python("probed", include_str!("health.py"))
            .with("terminationGracePeriodSeconds", 60)
            .with_main("startupProbe", probe("tcpSocket", json!({"port": 8080}), 150))
            .with_main("livenessProbe", probe("httpGet", json!({"port": 8080}), 1))
            .with_main("readinessProbe", probe("grpc", json!({"port": 9090}), 1))
            .beside(hog("hog", &format!("until [ -e /dev/shm/eat ]; do sleep 1; done; {TOUCH_512_MIB}")));
        check_together(&namespace.start_each_way(spec)?, |pod| {
            pod.sh("touch /dev/shm/eat /tmp/busy")?;
            expect_oom_kill(pod, "hog")?;
            pod.event("Readiness probe failed: service unhealthy")?;
            pod.await_container("main", "be unready", |it| it["ready"] == false && it["state"]["running"].is_object())?;

            pod.sh("touch /tmp/dead")?;
            pod.event("Liveness probe failed: HTTP probe failed with statuscode: 500")?;
            let end = pod.await_end_of("main")?;
            assert_eq!([&end["exitCode"], &end["reason"]], [&json!(7), &json!("Error")]);
            Ok(())
        })
    })
}

#[test]
#[ignore = "long"]
fn p5_every_oom_kill_is_reported_as_one() -> Result<()> {
    scenario("p5", |namespace| {
        let names = Vec::from_iter((0..10).map(|number| format!("hog-{number}")));
        for round in 0..5 {
            let hogs = names.iter().map(|name| hog(name, TOUCH_512_MIB));
            let pod = namespace.submit(hogs.fold(Spec::idle(&format!("sty-{round}")), Spec::beside))?;
            names.iter().try_for_each(|name| expect_oom_kill(&pod, name))?;
            assert_eq!(pod.sh("echo alive")?, "alive");
            pod.delete()?;
        }
        Ok(())
    })
}

/// There is no control: under runc the first such probe never returns, which is the fault.
#[test]
fn p6_a_probe_whose_child_holds_the_pipe_fails_on_schedule_and_leaks_nothing() -> Result<()> {
    scenario("p6", |namespace| {
        let script = "[ ! -e /tmp/hang ] || { echo >>/tmp/hang; sleep 999; }; true";
        let probe = json!({"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 2, "timeoutSeconds": 1});
        let source = namespace.start(Spec::idle("hanging").with_main("readinessProbe", probe))?;
        let clone = source.fork("hanging-fork")?;
        check_together(&[source, clone], |pod| {
            let shim = pod.shim_pid()?;
            let (before, began) = (footprint(shim)?, Instant::now());
            let probes = short_or_long(4, 150);
            pod.sh("touch /tmp/hang")?;
            for goal in (4..=probes).step_by(20).chain([probes]) {
                eventually("the probes to go on", || pod.sh(&format!("[ $(wc -l </tmp/hang) -ge {goal} ]")))?;
            }
            // Three times the schedule, and a minute for a node that is busy.
            ensure!(began.elapsed() < Duration::from_secs(60 + 6 * probes as u64), "took {:?}", began.elapsed());
            pod.await_container("main", "be unready", |status| status["ready"] == false)?;
            eventually("the shim to be as small as before", || {
                let after = footprint(shim)?;
                ensure!(after[0] <= before[0] + 2 && after[1] <= before[1] + 1024, "from {before:?} to {after:?}");
                Ok(())
            })
        })
    })
}

/// Its descriptors, and its own memory in KiB.
fn footprint(pid: u32) -> Result<[u64; 2]> {
    let text = node::sh(&format!("cd /proc/{pid}; ls fd | wc -l; grep RssAnon status | tr -cd 0-9"))?;
    let (descriptors, memory) = text.split_once('\n').context("not two numbers")?;
    Ok([descriptors.parse()?, memory.parse()?])
}
