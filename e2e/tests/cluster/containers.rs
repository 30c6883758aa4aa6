//! A pod's containers, from the first init container to the last sidecar's end.

use anyhow::Result;
use serde_json::{Value, json};
use tiffin_e2e::{Namespace, Pod, Spec, check_together, scenario, shell};

/// Each container notes what happens to it in one file.
fn team() -> Spec {
    let mounts = json!([{"name": "work", "mountPath": "/work"}]);
    let note = |word: &str| json!({"exec": {"command": ["sh", "-c", format!("echo {word} >>/work/diary")]}});
    let init = "echo init >>/work/diary; printf prepared >/dev/termination-log";
    let sidecar = "trap 'cat /work/diary; exit' TERM; echo sidecar >>/work/diary; sleep 86400 & wait";
    let is_up = json!({"exec": {"command": ["grep", "sidecar", "/work/diary"]}, "timeoutSeconds": 60,
                       "periodSeconds": 1, "failureThreshold": 100});
    let main = "trap 'printf crashed >/dev/termination-log; echo last words; exit 3' USR1
                trap 'echo term >>/work/diary; exit 7' TERM; touch /tmp/trapped; sleep 86401 & wait";
    let first = [
        shell("init", init, json!({"volumeMounts": mounts})),
        shell("sidecar", sidecar, json!({"volumeMounts": mounts, "restartPolicy": "Always", "startupProbe": is_up})),
    ];
    Spec::shell("team", main)
        .with("initContainers", json!(first))
        .with("volumes", json!([{"name": "work", "emptyDir": {}}]))
        .with("restartPolicy", "OnFailure")
        .with("terminationGracePeriodSeconds", 60)
        .with_main("volumeMounts", mounts)
        .with_main("lifecycle", json!({"postStart": note("post-start"), "preStop": note("pre-stop")}))
}

#[test]
fn p3_init_containers_sidecars_hooks_debuggers_and_restarts_take_their_turns() -> Result<()> {
    scenario("containers", |namespace| {
        check_together(&namespace.start_each_way(team())?, |pod| {
            let init = pod.await_end_of("init")?;
            assert_eq!([&init["reason"], &init["message"]], ["Completed", "prepared"]);
            debug(namespace, pod)?;
            restart(namespace, pod)?;

            pod.stop()?;
            assert_eq!(pod.await_end_of("main")?["exitCode"], 7);
            pod.await_end_of("sidecar")?;
            // The kubelet runs the hook for a clone too, whose container it believes to be new.
            let starts = "post-start\n".repeat(if pod.name().ends_with("-fork") { 3 } else { 2 });
            assert_eq!(pod.logs("sidecar")?, format!("init\nsidecar\n{starts}pre-stop\nterm"));
            Ok(())
        })
    })
}

fn debug(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let debugger = shell("debugger", "ps -o args; ls /proc/1/root/work", json!({"targetContainerName": "main"}));
    let mut broken = shell("broken", "", json!({}));
    broken["command"] = json!(["no-such-program"]);
    let patch = json!({"spec": {"ephemeralContainers": [debugger, broken]}}).to_string();
    namespace.kubectl(&["patch", "pod", pod.name(), "--subresource=ephemeralcontainers", "-p", &patch])?;

    let broken = pod.await_container("broken", "fail", |status| status.to_string().contains("StartError"))?;
    let failure = broken["state"].get("terminated").unwrap_or(&broken["lastState"]["terminated"]);
    assert_eq!(failure["exitCode"], 128);
    assert!(failure["message"].to_string().contains("executable file not found in $PATH"), "{failure}");
    pod.await_end_of("debugger")?;
    let seen = pod.logs("debugger")?;
    assert!(seen.contains("sleep 86401") && !seen.contains("sleep 86400") && seen.ends_with("diary"), "{seen}");
    Ok(())
}

fn restart(namespace: &Namespace, pod: &Pod) -> Result<()> {
    // The container may end before the command does, and take it along.
    pod.exec("main", &["sh", "-c", "touch /tmp/old; kill -USR1 1"], "")?;
    let is_back = |status: &Value| status["restartCount"] == 1 && status["ready"] == true;
    let end = &pod.await_container("main", "restart", is_back)?["lastState"]["terminated"];
    assert_eq!([&end["exitCode"], &end["message"]], [&json!(3), &json!("crashed")]);
    assert_eq!(namespace.kubectl(&["logs", pod.name(), "--container=main", "--previous"])?, "last words");
    assert_eq!(pod.sh("until [ -e /tmp/trapped ]; do sleep 1; done; ls /tmp")?, "trapped");
    Ok(())
}

#[test]
#[ignore = "long"]
fn a_pod_with_thousands_of_variables_is_forked() -> Result<()> {
    scenario("variables", |namespace| {
        let variables = (0..6000).map(|n| (format!("A_LONG_NAME_OF_SERVICE_{n:04}_PORT_80_TCP"), json!("")));
        let data = Value::from_iter(variables);
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "many"}, "data": data});
        // `apply` would repeat all of it in an annotation, which is too small.
        tiffin_e2e::run(&mut namespace.command(&["create", "-f-"]), &map.to_string())?.success()?;
        let spec = Spec::idle("many").with_main("envFrom", json!([{"configMapRef": {"name": "many"}}]));
        namespace.check_each_way(spec, |pod| {
            assert_eq!(pod.sh("tr '\\0' '\\n' </proc/1/environ | grep -c ^A_LONG")?, "6000");
            Ok(())
        })
    })
}
