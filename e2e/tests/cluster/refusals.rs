//! A pod that cannot start as it asks says why, and never starts cold.

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{Namespace, PYTHON, Spec, node, scenario, short_or_long};

const FORK_FROM: &str = "tiffin.dev/fork-from";

/// Each pod has to get an event with its words, and no container.
fn expect_refusals(namespace: &Namespace, cases: Vec<(Spec, &str)>) -> Result<()> {
    // The kubelet tries again and again, so only a few are kept at a time.
    for cases in cases.chunks(4) {
        let pods = namespace.submit_all(cases.iter().map(|(spec, _)| spec.clone()))?;
        for (pod, (_, words)) in pods.iter().zip(cases) {
            pod.event(words)?;
            let status = pod.status()?;
            assert!(status["phase"] == "Pending" && !status.to_string().contains("containerID"), "{status}");
        }
        namespace.kubectl(
            &[&["delete", "pod", "--wait=false"][..], &Vec::from_iter(pods.iter().map(|pod| pod.name()))].concat(),
        )?;
    }
    Ok(())
}

#[test]
fn an_unfit_source_or_clone_is_refused_by_name_and_the_source_is_unharmed() -> Result<()> {
    scenario("refusals", |namespace| {
        let others = namespace.submit_all([
            Spec::shell("stopped", "true"),
            Spec::idle("runc").under_runc(),
            Spec::idle("waiting").with("schedulingGates", json!([{"name": "example.com/never"}])),
        ])?;
        let source = namespace.start(Spec::idle("source"))?;
        source.sh("echo kept >/dev/shm/note")?;
        others[0].ended()?;
        let clone = |name| source.spec.fork(name);
        expect_refusals(
            namespace,
            vec![
                (clone("of-missing").annotate(FORK_FROM, "missing"), "it does not exist"),
                (clone("of-stopped").annotate(FORK_FROM, "stopped"), "it has stopped"),
                (clone("of-runc").annotate(FORK_FROM, "runc"), "it is not a tiffin pod"),
                (clone("of-waiting").annotate(FORK_FROM, "waiting"), "it is not running yet"),
                (clone("image").with_main("image", PYTHON), "has the image"),
                (clone("command").with_main("command", ["true"]), "has another command"),
                (clone("container").with_main("name", "other"), "the source has no container"),
                (clone("user").with("securityContext", json!({"runAsUser": 1})), "spec.securityContext differs"),
                (clone("small").memory_limit("64Mi"), "memory limit of 64 MiB is too small"),
            ],
        )?;
        source.annotate("tiffin.dev/forkable=false")?;
        expect_refusals(namespace, vec![(clone("of-unforkable"), "it is annotated tiffin.dev/forkable")])?;

        assert_eq!(source.sh("cat /dev/shm/note")?, "kept");
        source.annotate("tiffin.dev/forkable-")?;
        let as_typed = clone("as-typed").annotate(FORK_FROM, " Source\r\n");
        assert_eq!(namespace.start(as_typed)?.sh("cat /dev/shm/note")?, "kept");
        Ok(())
    })
}

#[test]
fn a_mistyped_annotation_or_a_host_namespace_is_refused_by_name() -> Result<()> {
    scenario("mistakes", |namespace| {
        let under_runc = namespace.submit(Spec::idle("runc").under_runc().annotate(FORK_FROM, "source"));
        let error = format!("{:#}", under_runc.err().expect("the API server took the pod"));
        assert!(error.contains("tiffin.dev/fork-from needs runtimeClassName: tiffin"), "{error}");
        expect_refusals(
            namespace,
            vec![
                (Spec::idle("key").annotate("tiffin.dev/fork-form", "source"), "tiffin.dev/fork-form"),
                (Spec::idle("domain").annotate("tifin.dev/fork-from", "source"), "the nearest is"),
                (Spec::idle("value").annotate("tiffin.dev/forkable", "maybe"), "maybe"),
                (Spec::idle("host").with("hostNetwork", true), "hostNetwork"),
            ],
        )
    })
}

#[test]
fn a_field_that_cannot_be_honoured_is_refused_by_its_path() -> Result<()> {
    scenario("fields", |namespace| {
        let selinux = json!({"seLinuxOptions": {"level": "s0:c1"}});
        let shared = json!([{"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"}]);
        let shared = Spec::idle("shared")
            .with("volumes", json!([{"name": "v", "emptyDir": {}}]))
            .with_main("securityContext", json!({"privileged": true}))
            .with_main("volumeMounts", shared);
        let sctp = json!([{"containerPort": 9, "protocol": "SCTP"}]);
        let socket = json!([{"name": "v", "hostPath": {"path": "/run/unused.sock", "type": "Socket"}}]);
        let mut cases = vec![
            (Spec::idle("users").with("hostUsers", false), "spec.hostUsers: false"),
            (Spec::idle("selinux").with_main("securityContext", selinux), "[main].securityContext.seLinuxOptions"),
            (shared, "spec.containers[main].volumeMounts.mountPropagation: Bidirectional"),
            (Spec::idle("pid").with("hostPID", true), "hostPID"),
            (Spec::idle("ipc").with("hostIPC", true), "hostIPC"),
            (Spec::idle("sctp").with_main("ports", sctp), "spec.containers[main].ports.protocol: SCTP"),
            (Spec::idle("socket").with("volumes", socket), "spec.volumes[v].hostPath.type: Socket"),
        ];
        cases.truncate(short_or_long(3, cases.len()));
        expect_refusals(namespace, cases)
    })
}

#[test]
fn e8_no_annotation_becomes_a_path_or_a_flag() -> Result<()> {
    scenario("e8", |namespace| {
        let keys = [FORK_FROM, "tiffin.dev/forkable", "tiffin.dev/capabilities"];
        let values = ["../canary", "canary --flag", "canary\ncanary"];
        // The first three cases hold each key and each value once.
        let case = |index: usize| {
            let (key, value) = (keys[index % 3], values[(index + index / 3) % 3]);
            (Spec::idle(&format!("case-{index}")).annotate(key, value), key)
        };
        expect_refusals(namespace, (0..short_or_long(3, 9)).map(case).collect())?;
        assert_eq!(node::sh("find /run /var/lib -ignore_readdir_race -maxdepth 3 -name '*canary*'")?, "");
        Ok(())
    })
}
