//! Warm pools, and claims on them.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{Spec, eventually, node};

use super::{Memory, counter, scenario, scenario_alone};

const RESTORE_FROM: &str = "tiffin.dev/restore-from";

#[test]
fn a_claim_steers_its_warm_pod_and_a_golden_member_resumes_its_own_work() -> Result<()> {
    scenario("golden", |namespace| {
        let spec = counter("pool");
        namespace.submit_pool(spec.clone().named("blank").open_template(), 1)?;
        let source = namespace.start(spec.clone().named("source"))?;
        let golden = Memory::of(&source)?;
        source.checkpoint("golden")?;
        namespace.submit_pool(spec.annotate(RESTORE_FROM, "golden").open_template(), 1)?;

        let (server, lab) = (TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?, std::env::var("TIFFIN_LAB_IPV4")?);
        let dial = format!("nc {lab} {} -e true", server.local_addr()?.port());
        namespace.await_pool("blank")?;
        let own = json!({RESTORE_FROM: "golden", "tiffin.dev/capabilities": "unrestricted"});
        let pod = namespace.claim("blank", "steered", own)?;
        assert!(pod.name().starts_with("blank-"), "it is not from the pool");
        pod.await_status("be restored", |status| {
            status["conditions"].to_string().contains("PodRestored").then_some(())
        })?;
        golden.clone().goes_on_in(&pod)?;
        pod.sh(&dial)?;

        namespace.await_pool("pool")?;
        let (pod, mut memory) = (namespace.claim("pool", "plain", json!({}))?, golden);
        memory.goes_on_in(&pod)?;
        assert!(pod.sh(&dial).is_err());
        namespace.suspend(pod.name())?;
        memory.goes_on_in(&namespace.resume(pod.name())?)
    })
}

/// Each member has touched every page of it.
#[test]
#[ignore = "long"]
fn a_golden_pool_of_twenty_with_256_mib_loaded_takes_under_600_mib() -> Result<()> {
    scenario_alone("golden-20", |namespace| {
        let program = "import numpy, signal
state = numpy.random.default_rng(1).integers(1 << 62, size=32 << 20)
signal.signal(signal.SIGUSR1, lambda *_: print('sum', state[::512].sum()))
print('loaded')
while True: signal.pause()";
        let spec = Spec::python("pool", program);
        let source = namespace.start(spec.clone().named("source"))?;
        source.await_log("loaded")?;
        source.sh("kill -USR1 1")?;
        let sum = source.await_log("sum")?.replace("loaded\n", "");
        source.checkpoint("golden").and_then(|()| source.delete())?;
        let before = used_mebibytes()?;
        namespace.submit_pool(spec.annotate(RESTORE_FROM, "golden").template(), 20)?;
        namespace.await_pool("pool")?;
        for name in namespace.kubectl(&["get", "pods", "-o=jsonpath={..metadata.name}"])?.split(' ') {
            let member = namespace.adopt(name)?;
            member.sh("kill -USR1 1").and_then(|_| member.await_log(&sum))?;
        }
        let taken = used_mebibytes()? - before;
        println!("the pool takes {taken} MiB");
        assert!((256..600).contains(&taken), "the pool takes {taken} MiB");
        Ok(())
    })
}

/// All that the node cannot give back without taking it from a process.
fn used_mebibytes() -> Result<i64> {
    let sum = "/^MemTotal/ { sum += $2 } /^MemFree/ { sum -= $2 } END { print int(sum / 1024) }";
    Ok(node::sh(&format!("sleep 5; sync; echo 3 >/proc/sys/vm/drop_caches; awk '{sum}' /proc/meminfo"))?.parse()?)
}

/// The commands of docs/agent-sandbox.md.
#[test]
#[ignore = "long"]
fn a_live_pool_moves_from_runc_to_tiffin() -> Result<()> {
    scenario("migration", |namespace| {
        namespace.submit_pool(counter("agent").under_runc().template(), 2)?;
        namespace.await_pool("agent")?;
        let earlier = namespace.claim("agent", "earlier", json!({}))?;
        let mut memory = Memory::of(&earlier)?;

        let page = include_str!("../../../../docs/agent-sandbox.md");
        let steps = page.split("## From runc").nth(1).and_then(|it| it.split("```").nth(1)).unwrap_or_default();
        let script = format!("kubectl() {{ command kubectl -n {} \"$@\"; }}{}", namespace.name(), &steps["sh".len()..]);
        tiffin_e2e::run(std::process::Command::new("sh").args(["-ec", &script]), "")?.success()?;
        eventually("the pool to be tiffin's", || {
            let members = [
                "get",
                "pods",
                "-l=agents.x-k8s.io/warm-pool-sandbox",
                "-o=jsonpath={.items[*].spec.runtimeClassName}",
            ];
            let all = namespace.kubectl(&["get", "pods", "-o=name"])?.lines().count();
            ensure!(namespace.kubectl(&members)? == "tiffin tiffin" && all == 3);
            Ok(())
        })?;
        namespace.await_pool("agent")?;
        let later = namespace.claim("agent", "later", json!({}))?;
        assert_eq!(later.sh("cat /run/tiffin/generation >/dev/null; echo VM")?, "VM");
        memory.goes_on_in(&earlier)
    })
}
