//! Suspensions that meet trouble.

use anyhow::Result;
use tiffin_e2e::node;

use super::{Memory, counter, scenario, scenario_alone};
use crate::snapshots::crashes::kill_daemon_at;
use crate::snapshots::{DIGEST_BALLAST, STORE, add_ballast, assert_says, await_no_stored_files, await_objects};

#[test]
#[ignore = "long"]
fn a_write_that_fails_is_retried_in_plain_sight() -> Result<()> {
    scenario("retried", |namespace| {
        namespace.apply(counter("box").sandbox())?;
        let pod = namespace.pod_of("box", "")?;
        let (mut memory, obstacle) = (Memory::of(&pod)?, format!("{STORE}/{}", namespace.name()));
        node::sh(&format!("touch {obstacle}"))?;
        let waited = namespace.plugin(&["tiffin", "suspend", "box", "--timeout=15s"])?.failure()?;
        assert_says(&waited, &["its state stays frozen", "Not a directory", "timed out"]);
        assert_says(&namespace.kubectl(&["get", "snapshots", "-o=jsonpath={..message}"])?, &["tried again"]);
        namespace.set_mode("box", "Running")?;
        node::sh(&format!("rm {obstacle}"))?;
        memory.goes_on_in(&namespace.pod_of("box", &pod.uid)?)
    })
}

#[test]
#[ignore = "long"]
fn o7_no_death_of_the_daemon_strands_a_sandbox() -> Result<()> {
    scenario_alone("o7", |namespace| {
        let spec = counter("box").annotate("tiffin.dev/serve-sdk", "true");
        namespace.apply(spec.sandbox())?;
        let mut pod = namespace.pod_of("box", "")?;
        let (mut memory, store) = (Memory::of(&pod)?, format!("{STORE}/{}", namespace.name()));
        let count = |pattern: &str| Ok::<usize, anyhow::Error>(node::sh(&format!("ls -d {pattern} | wc -l"))?.parse()?);
        // A shim has its directory before it asks to be admitted, and its socket before it reports that it runs.
        let starts = ["/run/tiffin/pods/*/console", "/run/tiffin/pods/*/socket"];
        let writes = [None, Some(("scratch/*", 1)), Some(("scratch/*/manifest", 1)), Some(("snapshots/*", 2))];
        for (write, start) in writes.into_iter().zip(starts.into_iter().cycle()) {
            let (digest, suspend) = (add_ballast(&pod, 16)?, || namespace.set_mode("box", "Suspended"));
            match write {
                Some((pattern, count)) => kill_daemon_at(namespace, &format!("{store}/{pattern}"), count, suspend)?,
                None => {
                    node::sh("systemctl stop tiffin-node")?;
                    suspend().and(node::sh("sleep 15; systemctl start tiffin-node"))?;
                }
            }
            namespace.suspend("box")?;
            kill_daemon_at(namespace, start, count(start)? + 1, || namespace.set_mode("box", "Running"))?;
            pod = namespace.pod_of("box", &pod.uid)?;
            memory.goes_on_in(&pod)?;
            assert_eq!(pod.sh(DIGEST_BALLAST)?, digest);
            assert_says(&node::sh(&format!("bash -c 'exec 3<>/dev/tcp/{}/8888; echo open'", pod.ips[0]))?, &["open"]);
        }
        for (name, start) in ["early", "late"].into_iter().zip(starts) {
            kill_daemon_at(namespace, start, count(start)? + 1, || namespace.submit(spec.fork(name)).map(drop))?;
            let clone = namespace.adopt(name)?.ready()?;
            memory.clone().goes_on_in(&clone).and_then(|()| clone.delete())?;
        }

        namespace.suspend("box")?;
        node::sh(&format!("rm -r {store}/snapshots/*"))?;
        assert_says(&namespace.plugin(&["tiffin", "resume", "box"])?.failure()?, &["cannot resume", "missing"]);
        namespace.delete_sandboxes()?;
        await_objects(namespace, &[])?;
        await_no_stored_files(namespace)
    })
}
