//! From a running pod to a snapshot, and on to new pods.

use anyhow::{Context, Result};
use serde_json::json;
use tiffin_e2e::{Namespace, PYTHON, Pod, check_each, node, scenario, short_or_long};

use super::{
    DIGEST_BALLAST, STORE, add_ballast, assert_says, await_no_stored_files, await_objects, event, stored_files, verdict,
};
use crate::pair;

const BALLAST_MIB: u64 = 16;

#[test]
fn s12_restored_pods_have_all_that_their_source_had_and_share_its_pages() -> Result<()> {
    scenario("s12", |namespace| {
        let mut spec = pair::spec("source");
        spec.0["metadata"]["labels"] = json!({"app": "served", "team": "kept"});
        let source = namespace.start(spec.clone())?;
        namespace.kubectl(&["expose", "pod", "source", "--port=7000", "--selector=app=served"])?;
        let digest = add_ballast(&source, BALLAST_MIB)?;
        source.checkpoint("first")?;
        pair::leave_marks(&source)?;
        source.checkpoint("second")?;
        stores_only_what_changed(namespace)?;
        let mut changed = spec.restore("second", "changed");
        changed.0["spec"]["containers"][1]["image"] = PYTHON.into();
        source.delete()?;

        let changed = namespace.submit(changed)?;
        let first = namespace.restore("second", "restored-0")?;
        let others = (1..short_or_long(3, 20)).map(|n| spec.restore("second", &format!("restored-{n}")));
        let mut pods = namespace.submit_all(others)?.into_iter().map(Pod::ready).collect::<Result<Vec<_>>>()?;
        pods.push(first);
        check_each(&pods, |pod| {
            assert_eq!(pod.sh(DIGEST_BALLAST)?, digest);
            pair::check_marks(pod)
        })?;
        share_the_ballast(&pods)?;
        let labels = namespace.kubectl(&["get", "pod", "restored-0", "-o=jsonpath={.metadata.labels}"])?;
        assert_eq!(labels, r#"{"team":"kept"}"#);
        assert_says(&changed.event("has the image")?, &["side", PYTHON]);
        assert_eq!(changed.status()?["phase"], "Pending");
        changed.delete()?;

        let tree = namespace.plugin(&["tiffin", "tree"])?.success()?;
        let top = "snapshot/first  Stored, of pod/source\n\
            └─ snapshot/second  Stored, of pod/source\n   ├─ pod/restored-0  Running";
        assert!(tree.starts_with(top) && tree.lines().count() == 2 + pods.len(), "{tree}");

        assert!(stored_files(namespace)? > 0);
        namespace.kubectl(&["patch", "snapshot", "first", "--type=merge", "-p", r#"{"spec": {"ttl": "1s"}}"#])?;
        namespace.kubectl(&["delete", "snapshot", "second"])?;
        namespace.kubectl(&["wait", "snapshot/first", "--for=delete", "--timeout=2m"])?;
        assert_eq!(node::sh(&format!("ls {STORE}/{}/snapshots", namespace.name()))?, "", "the finalizer waits");
        assert_eq!(pods[0].sh(DIGEST_BALLAST)?, digest, "a pod outlives its snapshot");
        namespace.empty()?;
        await_no_stored_files(namespace)
    })
}

fn stores_only_what_changed(namespace: &Namespace) -> Result<()> {
    let [first, second] =
        [namespace.snapshot("first")?, namespace.snapshot("second")?].map(|mut it| it["status"].take());
    let [whole, change] = [&first, &second].map(|status| status["storedBytes"].as_u64().unwrap_or_default());
    println!("the first snapshot has stored {whole} bytes, and the second {change}");
    assert!(whole > BALLAST_MIB << 20 && change > 0 && change < whole / 4);
    let table = namespace.kubectl(&["get", "snapshot", "second"])?;
    let (size, node) = (&second["size"], second["nodes"][0].as_str().context("it has no node")?);
    let columns =
        format!("NAME POD STATUS SIZE ADDED NODE PARENT EXPIRES AGE second source Stored {size} {change} {node} first");
    assert_says(&Vec::from_iter(table.split_whitespace()).join(" "), &[&columns]);
    event(namespace, "second", "Stored").map(drop)
}

/// Each pod has read all of it. Only the mappings of files count, and not those of the monitor's program.
fn share_the_ballast(pods: &[Pod]) -> Result<()> {
    let sum = r#"/^[0-9a-f]+-/ { counts = $6 != "" && $6 !~ /^\/(opt|usr|lib)/ }
        counts && /^Rss:/ { rss += $2 } counts && /^Pss:/ { pss += $2 } END { print rss - pss }"#;
    for pod in pods.iter().take(2) {
        let spared: u64 = node::sh(&format!("awk '{sum}' /proc/{}/smaps", pod.monitor_pid()?))?.parse()?;
        println!("among {} pods, sharing spares {} {spared} KiB", pods.len(), pod.name());
        assert!(spared >= (BALLAST_MIB << 10) * (pods.len() as u64 - 1) / pods.len() as u64);
    }
    Ok(())
}

#[test]
#[ignore = "long"]
fn the_example_counts_on_from_its_snapshot() -> Result<()> {
    scenario("example-snapshot", |namespace| {
        let apply =
            |file| namespace.kubectl(&["apply", "-f", &format!("{}/../examples/{file}", env!("CARGO_MANIFEST_DIR"))]);
        apply("source.yaml")?;
        let source = namespace.adopt("counter")?.ready()?;
        source.await_log("counter 2")?;
        apply("snapshot.yaml")?;
        assert_says(&verdict(namespace, "counter-saved")?, &["Stored"]);
        source.delete()?;
        apply("restored.yaml")?;
        let logs = namespace.adopt("counter-restored")?.ready()?.await_log("counter-restored ")?;
        assert!(!logs.lines().any(|line| line.ends_with(" 1")), "{logs}");
        await_objects(namespace, &["pod/counter-restored", "snapshot.tiffin.dev/counter-saved"])
    })
}
