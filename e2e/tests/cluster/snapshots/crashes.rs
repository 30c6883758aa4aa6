//! The node's daemon dies while it writes a snapshot.

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{Namespace, Spec, eventually, node, scenario_alone};

use super::{DIGEST_BALLAST, STORE, add_ballast, await_no_stored_files, submit_snapshot, verdict};

#[test]
#[ignore = "long"]
fn a_write_that_is_killed_leaves_a_whole_snapshot_or_none() -> Result<()> {
    scenario_alone("killed-writes", |namespace| {
        let source = namespace.start(Spec::idle("source").memory_limit("128Mi"))?;
        let digest = add_ballast(&source, 48)?;
        let mut failures = 0;
        // At the draft's start, at its first chunk, in its middle, at its manifest, and once it is committed.
        let moments = [("scratch/*", 1), ("chunks/*", 1), ("chunks/*", 24), ("*/*/manifest", 1), ("snapshots/*", 1)];
        for (round, (pattern, count)) in moments.into_iter().enumerate() {
            let name = &format!("round-{round}");
            let submit = || submit_snapshot(namespace, name, json!({"source": {"pod": "source"}}));
            kill_daemon_at(namespace, &format!("{STORE}/{}/{pattern}", namespace.name()), count, submit)?;

            let verdict = verdict(namespace, name)?;
            println!("killed at {count} of {pattern}: {verdict}");
            if verdict.starts_with("Stored") {
                assert_eq!(namespace.restore(name, name)?.sh(DIGEST_BALLAST)?, digest);
                namespace.kubectl(&["delete", "pod,snapshot", name])?;
            } else {
                failures += 1;
            }
            await_no_stored_files(namespace)?;
        }
        assert!(failures > 0, "no kill came in time");
        source.checkpoint("unharmed")?;
        assert_eq!(namespace.restore("unharmed", "unharmed")?.sh(DIGEST_BALLAST)?, digest);
        Ok(())
    })
}

/// Sets off `cause`, and kills the daemon as soon as so many of the node's files match the pattern.
pub fn kill_daemon_at(
    namespace: &Namespace,
    pattern: &str,
    count: usize,
    cause: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let kill = format!(
        r#"daemon=$(systemctl show --value -p MainPID tiffin-node); touch /run/{}
        timeout 120 sh -c 'until set -- {pattern}; [ -e "$1" ] && [ $# -ge {count} ]; do :; done; kill -KILL $0' $daemon"#,
        namespace.name()
    );
    std::thread::scope(|scope| {
        let killer = scope.spawn(|| node::sh(&kill));
        eventually("the trap to be set", || node::sh(&format!("rm /run/{}", namespace.name())))?;
        cause()?;
        killer.join().expect("it does not panic").map(drop)
    })
}
