//! A pod goes back to a snapshot, and stays the pod that it is.

use std::io::Read;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tiffin_e2e::{IDLE, Namespace, Pod, Spec, eventually, node, scenario, shell};

use crate::volumes::store::Store;

/// Counts each `USR1` in its memory, and prints the count.
const COUNTER: &str =
    "trap 'n=$((n+1)); echo count $n | tee /dev/shm/count' USR1; trap 'exit 7' TERM; trap 'exit 3' USR2
    httpd -p 8080 -h /work; touch /tmp/up; sleep 86400 & while :; do wait; done";
const NOTES: &str = "/note /work/note /dev/shm/note";

fn counter() -> Spec {
    Spec::shell("pod", COUNTER)
        .with("volumes", json!([{"name": "work", "emptyDir": {}}]))
        .with_main("volumeMounts", json!([{"name": "work", "mountPath": "/work"}]))
}

/// With a probe, an init container and a neighbour.
fn team() -> Spec {
    let work = json!({"volumeMounts": [{"name": "work", "mountPath": "/work"}]});
    let probe = json!({"httpGet": {"port": 8080, "path": "/ready"}, "periodSeconds": 2, "timeoutSeconds": 30});
    counter()
        .with("restartPolicy", "OnFailure")
        .with("terminationGracePeriodSeconds", 60)
        .with("initContainers", json!([shell("init", "echo once >>/work/ready", work)]))
        .with_main("readinessProbe", probe)
        .beside(shell("other", IDLE, json!({})))
}

/// Counts once more, leaves the count in every kind of storage, and gives what was there before, then the count.
fn step(pod: &Pod) -> Result<String> {
    let seen = pod.sh(&format!(
        "until [ -e /tmp/up ]; do sleep 0.1; done; cat {NOTES} 2>/dev/null || true
        rm -f /dev/shm/count; kill -USR1 1; until [ -s /dev/shm/count ]; do sleep 0.1; done
        cut -d' ' -f2 /dev/shm/count | tee {NOTES}"
    ))?;
    Ok(seen.replace('\n', " "))
}

/// All that would show that the pod had been replaced, restarted or unready.
fn standing(pod: &Pod) -> Result<Value> {
    let status = pod.status()?;
    Ok(json!([status["podIPs"], status["conditions"], status["containerStatuses"]]))
}

#[test]
fn a_reset_takes_memory_and_disks_back_and_leaves_the_pod_as_it_stands() -> Result<()> {
    scenario("reset", |namespace| {
        let stranger = namespace.submit(Spec::idle("stranger"))?;
        let pod = namespace.start(team())?;
        assert_eq!(step(&pod)?, "1");
        pod.checkpoint("one")?;
        let before = standing(&pod)?;
        assert_eq!(step(&pod)?, "1 1 1 2");
        pod.sh_in("other", "touch /later")?;

        ends_running_commands(namespace, &pod)?;
        assert_eq!(step(&pod)?, "1 1 1 2");
        assert_eq!(pod.sh_in("other", &format!("[ ! -e /later ]; wget -qO- {}:8080/ready", pod.ips[0]))?, "once");

        // Only the last snapshot is kept frozen, so these two come from the store.
        pod.checkpoint("two")?;
        pod.reset("one")?;
        assert_eq!([step(&pod)?, step(&pod)?], ["1 1 1 2", "2 2 2 3"]);
        pod.checkpoint("three")?;
        assert_eq!(namespace.snapshot("three")?["status"]["parent"], "one");
        pod.reset("two")?;

        stranger.ready()?.checkpoint("strange")?;
        let refusal = format!("{:#}", pod.reset("strange").unwrap_err());
        assert!(refusal.contains("cannot reset to snapshot \"strange\": the source has no container"), "{refusal}");
        let guess = pod.exec("main", &["tiffin.dev/reset", "one", "a-guess"], "")?.success().unwrap_err();
        assert!(format!("{guess:#}").contains("another Snapshot"), "{guess:#}");
        assert_eq!(step(&pod)?, "2 2 2 3");
        assert_eq!(standing(&pod)?, before);
        assert_eq!(pod.logs("main")?.replace("count ", "").replace('\n', " "), "1 2 2 2 3 3");

        pod.exec("main", &["kill", "-USR2", "1"], "")?;
        pod.await_container("main", "restart", |status| status["restartCount"] == 1 && status["ready"] == true)?;
        pod.reset("three")?;
        assert_eq!(step(&pod)?, "3 3 3 4");
        assert_eq!(step(&pod.fork("clone")?)?, "4 4 4 5");
        pod.stop()?;
        assert_eq!(pod.await_end_of("main")?["exitCode"], 7);
        Ok(())
    })
}

fn ends_running_commands(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let mut exec = namespace.command(&["exec", pod.name(), "-c=main", "--", "sh", "-c", "echo; sleep 999"]);
    let mut exec = exec.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    exec.stdout.as_mut().context("the output is not piped")?.read_exact(&mut [0])?;
    pod.reset("one")?;
    assert_eq!(exec.wait()?.code(), Some(137));
    Ok(())
}

#[test]
#[ignore = "long"]
fn a_reset_keeps_what_is_the_pods_own_and_ends_its_debuggers() -> Result<()> {
    scenario("reset-own", |namespace| {
        let store = Store::create(namespace, "mkdir data")?;
        let limits = |memory: &str| json!({"limits": {"cpu": "1", "memory": memory}, "requests": {"memory": memory}});
        let script =
            "exec 3>>/data/log; trap 'echo line >&3' USR1; touch /tmp/up; sleep 86400 & while :; do wait; done";
        let pod = namespace.start(
            Spec::shell("pod", script)
                .with("volumes", json!([store.host_path("data", "data")]))
                .with_main("volumeMounts", json!([{"name": "data", "mountPath": "/data"}]))
                .with_main("resources", limits("32Mi")),
        )?;
        pod.sh("until [ -e /tmp/up ]; do sleep 0.1; done")?;
        pod.checkpoint("small")?;
        assert_eq!(namespace.snapshot("small")?["status"]["volumesLeftOut"], json!(["data"]));

        let patch = |part: &str, spec: Value| {
            namespace.kubectl(&["patch", "pod", "pod", "--subresource", part, "-p", &json!({"spec": spec}).to_string()])
        };
        patch("resize", json!({"containers": [{"name": "main", "resources": limits("256Mi")}]}))?;
        patch("ephemeralcontainers", json!({"ephemeralContainers": [shell("debugger", IDLE, json!({}))]}))?;
        pod.await_container("main", "grow", |status| status["resources"]["limits"]["memory"] == "256Mi")?;
        pod.await_container("debugger", "run", |status| status["state"]["running"].is_object())?;
        pod.sh("echo newer >/data/note")?;

        let refusal = format!("{:#}", pod.reset("small").unwrap_err());
        assert!(refusal.contains(r#"its writable volumes ["data"]"#), "{refusal}");
        pod.annotate("tiffin.dev/share-volumes=data")?;
        eventually("the node to see the annotation", || pod.reset("small"))?;
        assert_eq!(pod.await_end_of("debugger")?["exitCode"], 137);
        let seen = pod.sh("cat /sys/fs/cgroup/memory.max /data/note; dd if=/dev/zero of=/dev/null bs=200M count=1
            kill -USR1 1; until [ -s /data/log ]; do sleep 0.1; done; sync")?;
        assert_eq!([seen, store.sh("cat data/log")?], ["268435456\nnewer", "line"]);
        namespace.empty()
    })
}

#[test]
#[ignore = "long"]
fn a_thousand_resets_leave_memory_disk_and_descriptors_flat() -> Result<()> {
    scenario("resets", |namespace| {
        let pod = namespace.start(counter().memory_limit("32Mi"))?;
        step(&pod)?;
        // One comes from the store, and the other from its frozen state.
        let snapshots = ["stored", "frozen"];
        snapshots.iter().try_for_each(|name| pod.checkpoint(name))?;
        let reset = |times: usize| {
            (0..times).try_for_each(|round| {
                pod.reset(snapshots[round % 2])?;
                ensure!(round % 51 > 0 || step(&pod)? == "1 1 1 2", "round {round} has another state");
                Ok(())
            })
        };
        reset(20)?;
        let (before, standing_before) = (footprint(&pod)?, standing(&pod)?);
        let began = Instant::now();
        reset(1000)?;
        println!("a reset took {:.0?}", began.elapsed() / 1000);
        eventually("the pod to be as small as before", || {
            let after = footprint(&pod)?;
            let is_flat = |((after, before), slack): ((&u64, &u64), u64)| *after <= before + slack;
            ensure!(after.iter().zip(&before).zip([2, 2048, 16384, 1024, 2]).all(is_flat), "{before:?} to {after:?}");
            println!("from {before:?} to {after:?}");
            Ok(())
        })?;
        assert_eq!(standing(&pod)?, standing_before);
        Ok(())
    })
}

/// The shim's descriptors and KiB, the KiB that the pod is charged for, and the monitor's KiB of disk and descriptors.
fn footprint(pod: &Pod) -> Result<Vec<u64>> {
    let (shim, monitor, cgroup) = (pod.shim_pid()?, pod.monitor_pid()?, pod.cgroup()?);
    let text = node::sh(&format!(
        "ls /proc/{shim}/fd | wc -l; grep RssAnon /proc/{shim}/status | tr -cd '0-9\\n'
        echo $(($(cat {cgroup}/memory.current) / 1024))
        du -Lck /proc/{monitor}/fd/* /run/tiffin/pods/*/console | tail -n 1 | cut -f1; ls /proc/{monitor}/fd | wc -l"
    ))?;
    Ok(text.lines().map(str::parse).collect::<Result<_, _>>()?)
}
