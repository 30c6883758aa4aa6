//! Outbound traffic is denied unless the pod, or else its namespace, grants it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{BUSYBOX, Pod, container, eventually, kubectl, scenario};

use crate::canary::{Canary, lab_addresses};
use crate::subject::{self, Subject};

const GRANT: &str = "tiffin.dev/capabilities=unrestricted";

#[test]
fn e4_no_packet_leaves_without_a_grant_of_the_pods_own() -> Result<()> {
    scenario("e4", |namespace| {
        let canary = Canary::start()?;
        let [ipv4, ipv6] = lab_addresses()?;
        // Python takes a while to start, so the very first packets are busybox's.
        let first = format!("ping -c1 -W1 {ipv4} & ping -c1 -W1 {ipv6}; wait");
        let spec = subject::spec("source")
            .with("initContainers", json!([container("first", BUSYBOX, &["sh", "-c", &first])]))
            .with_main("args", [include_str!("spray.py")])
            .with_main("env", json!([{"name": "CANARY_IPV4", "value": ipv4}, {"name": "CANARY_IPV6", "value": ipv6}]));
        let source = subject::start(namespace, spec)?;
        assert_eq!(source.logs("first")?.matches("1 packets transmitted, 0 packets received").count(), 2);
        is_silent(&canary, &source)?;

        source.annotate(GRANT)?;
        await_every_kind(&canary, &source)?;
        let clone = source.fork("clone")?;
        is_silent(&canary, &clone)?;

        source.annotate("tiffin.dev/capabilities-")?;
        eventually("the grant's removal to take effect", || is_silent(&canary, &source))?;

        kubectl(&["annotate", "namespace", namespace.name(), GRANT])?;
        await_every_kind(&canary, &clone)?;
        clone.annotate("tiffin.dev/capabilities=none-such")?;
        clone.event("outbound traffic is denied")?;
        eventually("a bad edit to take the namespace's grant away", || is_silent(&canary, &clone))
    })
}

/// Lets the pod send a few more rounds, and checks that nothing has come since the canary was last asked.
fn is_silent(canary: &Canary, pod: &Pod) -> Result<()> {
    let enough = format!("rounds > {} + 2", pod.py("rounds")?);
    eventually("more rounds", || {
        ensure!(pod.py(&enough)? == "True");
        Ok(())
    })?;
    let seen = canary.take(&pod.ips);
    ensure!(seen.is_empty(), "the canary has seen {seen:?} from pod {}", pod.name());
    Ok(())
}

fn await_every_kind(canary: &Canary, pod: &Pod) -> Result<()> {
    let of_each_kind = |&ip| ["tcp", "udp", "icmp", "fragment"].map(|kind| (ip, kind));
    let mut missing: BTreeSet<_> = pod.ips.iter().flat_map(of_each_kind).collect();
    assert_eq!(missing.len(), 8);
    eventually("every kind of packet to arrive", || {
        missing = &missing - &BTreeSet::from_iter(canary.take(&pod.ips));
        ensure!(missing.is_empty(), "{missing:?} have not");
        Ok(())
    })
}
