//! The Snapshot resource by itself. No VM runs here.

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{Spec, run, scenario};

use super::{assert_says, await_objects, event, submit_snapshot, verdict};

#[test]
fn a_snapshot_of_an_unfit_pod_fails_with_the_cause() -> Result<()> {
    scenario("unfit-sources", |namespace| {
        let unplaced = |name| Spec::idle(name).with("schedulingGates", json!([{"name": "example.com/never"}]));
        namespace.submit_all([unplaced("waiting"), unplaced("foreign").under_runc()])?;
        for (name, pod, cause) in [
            ("a", "missing", "does not exist"),
            ("b", " Waiting", "is not running yet"),
            ("c", "foreign", "is not a tiffin pod"),
            ("d", "../kube-system/pod", "bare name"),
        ] {
            submit_snapshot(namespace, name, json!({"source": {"pod": pod}}))?;
            assert_says(&verdict(namespace, name)?, &["Failed", cause]);
            assert_says(&event(namespace, name, "Failed")?, &[cause]);
        }
        for (command, cause) in [
            (&["checkpoint", "waiting"][..], "is not running yet"),
            (&["checkpoint", "waiting", "--name=a"], "already exists"),
            (&["checkpoint", "waiting", "--as=nobody"], "is forbidden"),
            (&["tiffin", "restore", "missing", "--name=p"], "Snapshot missing does not exist"),
            (&["tiffin", "restore", "snapshot/c", "--name=p"], "is not a tiffin pod"),
            (&["tiffin", "reset", "waiting", "--to=missing"], "Snapshot missing does not exist"),
        ] {
            assert_says(&namespace.plugin(command)?.failure()?, &[cause]);
        }

        let on_a_lost_node = r#"{"status": {"nodes": ["lost"]}}"#;
        namespace.kubectl(&["patch", "snapshot", "b", "--subresource=status", "--type=merge", "-p", on_a_lost_node])?;
        namespace.kubectl(&["delete", "snapshot", "b", "c", "d"])?;
        await_objects(namespace, &["pod/foreign", "pod/waiting", "snapshot.tiffin.dev/a"])
    })
}

#[test]
fn a_source_is_fixed_and_a_ttl_can_be_mended() -> Result<()> {
    scenario("ttl", |namespace| {
        let submit = |source, ttl| submit_snapshot(namespace, "s", json!({"source": source, "ttl": ttl}));
        for source in [json!({}), json!({"pod": "a", "upload": "b"}), json!({"pods": "a"})] {
            assert_says(&submit(source, "1h").unwrap_err().to_string(), &["spec.source"]);
        }
        submit(json!({"pod": "a"}), "1 sekund")?;
        assert_says(&submit(json!({"pod": "b"}), "1h").unwrap_err().to_string(), &["cannot be changed"]);
        assert_says(&event(namespace, "s", "InvalidTTL")?, &["1 sekund"]);
        assert_says(&namespace.kubectl(&["get", "snapshot", "s"])?, &["never: ttl \"1 sekund\" is not a duration"]);
        submit(json!({"pod": "a"}), " 4 Seconds")?;
        event(namespace, "s", "Expired")?;
        await_objects(namespace, &[])
    })
}

#[test]
fn kubernetes_own_roles_cover_snapshots_but_not_their_status() -> Result<()> {
    scenario("roles", |namespace| {
        for (role, expected) in [("view", "yes no no"), ("edit", "yes yes no"), ("admin", "yes yes no")] {
            namespace.kubectl(&["create", "rolebinding", role, "--clusterrole", role, "--user", role])?;
            let answers = [&["watch"][..], &["create"], &["patch", "--subresource=status"]].map(|verb| {
                run(namespace.command(&["auth", "can-i", "--as", role]).args(verb).arg("snapshots.tiffin.dev"), "")
            });
            let answers = answers.into_iter().map(|answer| Ok(answer?.stdout.trim().into()));
            assert_eq!(answers.collect::<Result<Vec<String>>>()?.join(" "), expected, "{role}");
        }
        Ok(())
    })
}
