//! The node's own services restart under running pods.

use anyhow::{Result, ensure};
use tiffin_e2e::{Pod, Spec, check_together, eventually, node, scenario_alone};

const COUNTER: &str = "trap exit TERM; while :; do echo $((n += 1)); sleep 1; done";

#[test]
fn o2_logs_and_exec_go_on_after_containerd_the_kubelet_and_the_proxy_restart() -> Result<()> {
    scenario_alone("o2", |namespace| {
        let pods = namespace.start_each_way(Spec::shell("counter", COUNTER))?;
        for service in ["containerd", "kubelet", "tiffin-cri"] {
            node::sh(&format!("systemctl restart {service}"))?;
            check_together(&pods, |pod| {
                let then = eventually("the log", || count(pod))?;
                eventually("the count to go on", || {
                    ensure!(count(pod)? > then + 1, "it stands near {then}");
                    Ok(())
                })?;
                assert_eq!(eventually("a command to run", || pod.sh("echo alive"))?, "alive");
                Ok(())
            })?;
        }
        let late = pods[1].fork("late-fork")?;
        late.await_log("\n")?;
        check_together(&pods, |pod| {
            let numbers = numbers(pod)?;
            assert!(numbers.is_sorted_by(|one, next| one + 1 == *next), "{numbers:?}");
            let status = pod.await_container("main", "be ready", |status| status["ready"] == true)?;
            assert_eq!(status["restartCount"], 0);
            Ok(())
        })
    })
}

fn numbers(pod: &Pod) -> Result<Vec<u32>> {
    pod.logs("main")?.lines().map(|line| Ok(line.parse()?)).collect()
}

fn count(pod: &Pod) -> Result<u32> {
    Ok(numbers(pod)?.pop().unwrap_or(0))
}
