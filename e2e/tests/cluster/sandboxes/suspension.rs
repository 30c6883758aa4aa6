//! What a Sandbox keeps from one pod to the next.

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{Namespace, PYTHON, Pod, Spec, eventually, node, run, short_or_long};

use super::{Memory, counter, scenario};
use crate::images::published::{Published, lab_image, layer};
use crate::snapshots::{assert_says, await_no_stored_files, await_objects, submit_snapshot, verdict};
use crate::volumes::store::Store;

fn evict(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", namespace.name(), pod.name());
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
    run(&mut namespace.command(&["create", "--raw", &path, "-f-"]), &eviction.to_string())?.success().map(drop)
}

/// The pod has a grace period of one second.
#[test]
fn s9_cycles_and_an_eviction_lose_nothing_and_open_files_on_a_claim_go_on() -> Result<()> {
    scenario("cycles", |namespace| {
        let store = Store::create(namespace, "mkdir data; for name in a b c; do seq 3 >data/$name; done")?;
        let spec = counter("box")
            .with("volumes", json!([store.claim("data", "Filesystem")?]))
            .with_main("volumeMounts", json!([{"name": "data", "mountPath": "/data"}]));
        namespace.apply(spec.sandbox())?;
        let pod = namespace.pod_of("box", "")?;
        let mut memory = Memory::of(&pod)?;
        pod.sh("(exec 3</data/a 4>>/data/b 5>>/data/c; read first <&3; touch /tmp/open
            until [ -e /tmp/go ]; do sleep 1; done; read second <&3; echo $second >/tmp/found
            for fd in 4 5; do echo more | dd conv=fsync >&$fd || echo failed >>/tmp/found; done; touch /tmp/done) >/dev/null 2>&1 &
            until [ -e /tmp/open ]; do sleep 0.1; done; echo unsynced >/note")?;

        namespace.suspend("box")?;
        node::await_nothing_left_of(std::slice::from_ref(&pod.uid))?;
        store.sh("rm data/b; echo other >data/new; mv data/new data/c")?;
        let mut pod = namespace.resume("box")?;
        memory.goes_on_in(&pod)?;
        assert_eq!(
            pod.sh("touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.1; done; cat /tmp/found")?,
            "2\nfailed\nfailed"
        );
        assert_eq!(store.sh("cat data/c")?, "other");
        namespace.submit(spec.fork("clone"))?.event("share-volumes")?;
        namespace.kubectl(&["delete", "pod", "clone", "--wait=false"])?;

        for cycle in 0..short_or_long(1, 20) {
            namespace.set_mode("box", "Suspended")?;
            let goal = if cycle % 2 == 0 { "--for=jsonpath={.metadata.deletionTimestamp}" } else { "--for=delete" };
            // The pod may be gone already.
            let _ = namespace.kubectl(&["wait", "pod/box", goal, "--timeout=2m"]);
            namespace.set_mode("box", "Running")?;
            pod = namespace.pod_of("box", &pod.uid)?;
            memory.goes_on_in(&pod)?;
        }
        evict(namespace, &pod)?;
        let pod = namespace.pod_of("box", &pod.uid)?;
        memory.goes_on_in(&pod)?;
        assert_eq!(pod.sh("cat /note; ls /data")?, "unsynced\na\nc", "no process has seen the stop signal");
        eventually("the earlier states to go", || {
            ensure!(namespace.kubectl(&["get", "snapshots", "-o=name"])?.lines().count() == 1);
            Ok(())
        })?;

        namespace.kubectl(&["delete", "pod", "box", "--grace-period=30", "--wait=false"])?;
        let pod = namespace.pod_of("box", &pod.uid)?;
        Memory::of(&pod)?;
        assert_eq!(pod.sh("ls /data")?, "a\nc\nsignalled");
        namespace.delete_sandboxes()?;
        await_objects(namespace, &[])?;
        await_no_stored_files(namespace)
    })
}

#[test]
fn another_image_sets_the_state_aside_and_a_namesake_never_gets_it() -> Result<()> {
    scenario("changes", |namespace| {
        let spec = counter("box");
        namespace.apply(spec.sandbox())?;
        let mut memory = Memory::of(&namespace.pod_of("box", "")?)?;
        namespace.suspend("box")?;
        let state = namespace.kubectl(&["get", "snapshots", "-o=jsonpath={..metadata.name}"])?;
        namespace.patch_sandbox("box", spec.clone().with_main("image", PYTHON).sandbox()["spec"].take())?;
        let pod = namespace.resume("box")?;
        assert_says(&pod.event("starts cold")?, &[&format!("kept as Snapshot {state:?}"), "has the image"]);
        Memory::of(&pod)?;

        namespace.suspend("box")?;
        // The garbage collector is given no chance to be the reason.
        namespace.kubectl(&["delete", "sandbox", "box", "--cascade=orphan"])?;
        namespace.apply(spec.clone().with_main("image", PYTHON).sandbox())?;
        Memory::of(&namespace.pod_of("box", "")?)?;
        assert!(namespace.snapshot(&state)?["metadata"]["ownerReferences"].is_null());
        memory.goes_on_in(&namespace.restore(&state, "kept")?)
    })
}

#[test]
#[ignore = "long"]
fn a_drain_a_metadata_edit_a_moved_tag_and_no_grace_period_keep_the_state_and_cold_drops_it() -> Result<()> {
    scenario("edits", |namespace| {
        let publish = |version| {
            Published::new(
                namespace,
                "moving",
                &lab_image("busybox")?.layer(layer(&format!("echo {version} >version"))?),
            )
        };
        let first = publish(1)?;
        let spec = counter("box").with_main("image", &*first.reference).with_main("imagePullPolicy", "Always");
        let mut sandbox = spec.with("terminationGracePeriodSeconds", 0).sandbox();
        sandbox["spec"]["service"] = true.into();
        namespace.apply(sandbox)?;
        let pod = namespace.pod_of("box", "")?;
        let mut memory = Memory::of(&pod)?;
        submit_snapshot(namespace, "asked", json!({"source": {"sandbox": "Box"}}))?;
        assert_says(&verdict(namespace, "asked")?, &["Stored"]);
        namespace.suspend("box")?;
        let _second = publish(2)?;
        let metadata =
            json!({"labels": {"drained": namespace.name()}, "annotations": {"tiffin.dev/serve-sdk": "true"}});
        namespace.patch_sandbox(
            "box",
            json!({"podTemplate": {"metadata": metadata, "spec": {"terminationGracePeriodSeconds": 1}}}),
        )?;
        let pod = namespace.resume("box")?;
        memory.goes_on_in(&pod)?;
        assert_eq!(pod.sh("cat /version")?, "1");
        let url = format!("http://box.{}.svc.cluster.local:8888/", namespace.name());
        let client = namespace.start(Spec::idle("client").under_runc())?;
        assert_says(&eventually("its Service", || client.sh(&format!("wget -qO- {url}")))?, &["ok"]);

        let node = namespace.kubectl(&["get", "pod", "box", "-o=jsonpath={.spec.nodeName}"])?;
        let drained = namespace.kubectl(&["drain", &node, &format!("--pod-selector=drained={}", namespace.name())]);
        namespace.kubectl(&["uncordon", &node]).and(drained)?;
        let pod = namespace.pod_of("box", &pod.uid)?;
        memory.goes_on_in(&pod)?;

        pod.annotate("tiffin.dev/suspend=Cold")?;
        namespace.suspend("box")?;
        let pod = namespace.resume("box")?;
        Memory::of(&pod)?;
        assert_eq!(pod.sh("cat /version")?, "2");
        namespace.patch_sandbox("box", json!({"shutdownTime": "2020-01-01T00:00:00Z", "shutdownPolicy": "Delete"}))?;
        await_objects(namespace, &["pod/client", "snapshot.tiffin.dev/asked"])
    })
}
