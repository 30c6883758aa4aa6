//! Limits, resizes, and what the kubelet reports of a pod's use.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tiffin_e2e::{
    BUSYBOX, Namespace, PYTHON, Pod, Spec, check_each, container, eventually, kubectl, node, scenario, scenario_alone,
    short_or_long,
};

const MIB: u64 = 1 << 20;

/// The pod's part of the kubelet's summary API.
fn summary(pod: &Pod) -> Result<Value> {
    let node = kubectl(&["get", "nodes", "-o=jsonpath={.items[0].metadata.name}"])?;
    let all = kubectl(&["get", "--raw", &format!("/api/v1/nodes/{node}/proxy/stats/summary")])?;
    let all: Value = serde_json::from_str(&all)?;
    let own = all["pods"].as_array().into_iter().flatten().find(|it| it["podRef"]["uid"] == *pod.uid);
    own.cloned().context("the summary lacks the pod")
}

/// A number of the item with this name, such as a container or a volume.
fn figure(list: &Value, name: &str, pointer: &str) -> Result<u64> {
    let item = list.as_array().into_iter().flatten().find(|it| it["name"] == name);
    item.and_then(|it| it.pointer(pointer)?.as_u64()).with_context(|| format!("{name} has no {pointer}"))
}

fn on_node(pod: &Pod, file: &str) -> Result<String> {
    node::sh(&format!("cat {}/{file}", pod.cgroup()?))
}

fn limits(cpu: &str, memory: &str) -> Value {
    json!({"limits": {"cpu": cpu, "memory": memory}, "requests": {"cpu": "10m", "memory": "16Mi"}})
}

const HOLD_AND_SPIN: &str = "
import os, sys, time
held = b'x' * (int(sys.argv[1]) << 20)
print('holding')
while True:
    sum(range(100_000)) if os.path.exists('/dev/shm/spin') else time.sleep(1)
";

#[test]
fn p9_the_kubelet_reports_what_each_container_uses_under_its_cpu_limit() -> Result<()> {
    scenario_alone("p9-stats", |namespace| {
        let (mib, millicpus): (u64, u64) = short_or_long((64, 400), (200, 1000));
        let main = container("main", PYTHON, &["python3", "-uc", HOLD_AND_SPIN, &mib.to_string()]);
        let spec = Spec::idle("stats")
            .with("containers", json!([main, container("idle", BUSYBOX, &["sleep", "86400"])]))
            .with_main("resources", limits(&format!("{millicpus}m"), "300Mi"));
        let [control, source] = [namespace.submit(spec.control())?, namespace.submit(spec)?].map(Pod::ready);
        let (control, source) = (control?, source?);
        source.await_log("holding")?;
        let used = |pod| figure(&summary(pod)?["containers"], "main", "/cpu/usageCoreNanoSeconds");
        let clone = source.fork("stats-fork")?;
        let inherited: u64 = source.sh("sed -n 's/^usage_usec //p' /sys/fs/cgroup/cpu.stat")?.parse()?;
        assert!(eventually("the clone's first sample", || used(&clone))? < inherited * 1000 / 2);

        let pods = [control, source, clone];
        // The node has two CPUs.
        for group in pods.chunks(short_or_long(3, 1)) {
            check_each(group, |pod| pod.sh("touch /dev/shm/spin").map(drop))?;
            check_each(group, |pod| {
                eventually("true figures", || {
                    let containers = &summary(pod)?["containers"];
                    let cpu = |name| figure(containers, name, "/cpu/usageNanoCores").map(|nanos| nanos / 1_000_000);
                    let memory = |name| figure(containers, name, "/memory/workingSetBytes").map(|bytes| bytes / MIB);
                    let (busy, idle) = ((cpu("main")?, memory("main")?), (cpu("idle")?, memory("idle")?));
                    ensure!((millicpus * 3 / 4..millicpus * 9 / 8).contains(&busy.0), "main uses {busy:?}");
                    ensure!((mib..mib + 24).contains(&busy.1) && idle.0 < 10 && idle.1 < 4, "{busy:?} and {idle:?}");
                    Ok(())
                })?;
                pod.sh("rm /dev/shm/spin").map(drop)
            })?;
        }
        Ok(())
    })
}

fn resize(namespace: &Namespace, pod: &Pod, resources: &Value) -> Result<()> {
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": resources}]}});
    namespace.kubectl(&["patch", "pod", pod.name(), "--subresource=resize", "-p", &patch.to_string()]).map(drop)
}

fn await_resources(pod: &Pod, resources: &Value) -> Result<()> {
    pod.await_status("be resized", |status| (status["containerStatuses"][0]["resources"] == *resources).then_some(()))
}

#[test]
fn a_pod_is_resized_in_place_and_gives_back_what_it_frees() -> Result<()> {
    scenario("resize", |namespace| {
        let pods = namespace.start_each_way(Spec::idle("grows").with_main("resources", limits("1", "32Mi")))?;
        let own_limits = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max";
        // More than all the RAM that the VM started with.
        let touch = "dd if=/dev/zero of=/dev/null bs=200M count=1";
        let overhead = namespace.kubectl(&["get", "pod", "grows", "-o=jsonpath={.spec.overhead.memory}"])?;
        let overhead = overhead.strip_suffix("Mi").context("the overhead is not in Mi")?.parse::<u64>()? * MIB;
        assert!(on_node(&pods[1], "memory.current")?.parse::<u64>()? < overhead);

        let (large, small) = (limits("1500m", "256Mi"), limits("500m", "128Mi"));
        pods.iter().try_for_each(|pod| resize(namespace, pod, &large))?;
        check_each(&pods, |pod| {
            await_resources(pod, &large)?;
            assert_eq!(pod.sh(&format!("{own_limits}; taskset 2 {touch}"))?, "150000 100000\n268435456");
            Ok(())
        })?;
        check_each(&pods, |pod| {
            eventually("the node to get the memory back", || {
                let used: u64 = on_node(pod, "memory.current")?.parse()?;
                ensure!(used < 32 * MIB + overhead, "the pod holds {} MiB", used / MIB);
                Ok(())
            })?;
            resize(namespace, pod, &small)
        })?;
        check_each(&pods, |pod| {
            await_resources(pod, &small)?;
            assert_eq!(pod.sh(own_limits)?, "50000 100000\n134217728");
            assert_eq!(pod.status()?["containerStatuses"][0]["restartCount"], 0);
            Ok(())
        })?;

        // It inherits RAM and a vCPU that were added, and grows on to its own limit.
        let clone = namespace.start(pods[1].spec.fork("larger").with_main("resources", limits("2", "700Mi")))?;
        let total = "sed -n 's/MemTotal: *\\(.*\\) kB/\\1/p' /proc/meminfo";
        assert!(clone.sh(&format!("taskset 2 true; {total}"))?.parse::<u64>()? > 700 << 10);
        Ok(())
    })
}

fn with_scratch(spec: Spec, empty_dir: Value) -> Spec {
    spec.with("volumes", json!([{"name": "scratch", "emptyDir": empty_dir}]))
        .with_main("volumeMounts", json!([{"name": "scratch", "mountPath": "/scratch"}]))
}

#[test]
fn v3_storage_is_reported_and_a_pod_that_exceeds_a_limit_is_evicted() -> Result<()> {
    scenario("v3-storage", |namespace| {
        let (limit, written) = short_or_long(("20Mi", 30), ("50Mi", 200));
        // The long form leaves it to the guest when to write back.
        let sync = short_or_long("sync", "true");
        let fill = |pod: &Pod, directory: &str, mib: u64| {
            pod.sh(&format!("dd if=/dev/zero of={directory}/filler bs=1M count={mib}; {sync}")).map(drop)
        };
        let volume = namespace.start_each_way(with_scratch(Spec::idle("volume"), json!({"sizeLimit": limit})))?;
        let resources = json!({"limits": {"ephemeral-storage": limit}});
        let root = namespace.start_each_way(Spec::idle("root").with_main("resources", resources))?;

        check_each(&volume, |pod| fill(pod, "/scratch", 12).and_then(|()| fill(pod, "", 6)))?;
        check_each(&volume, |pod| {
            eventually("true figures", || {
                let summary = summary(pod)?;
                let scratch = figure(&summary["volume"], "scratch", "/usedBytes")? / MIB;
                let layer = figure(&summary["containers"], "main", "/rootfs/usedBytes")? / MIB;
                ensure!((scratch, layer) == (12, 6), "the emptyDir has {scratch} MiB, and the root {layer}");
                Ok(())
            })
        })?;

        let ways = [(&volume, "/scratch", "EmptyDir volume \"scratch\" exceeds"), (&root, "", "ephemeral")];
        for (pods, directory, _) in ways {
            // The eviction may cut it short.
            pods.iter().for_each(|pod| drop(fill(pod, directory, written)));
        }
        ways.into_iter().try_for_each(|(pods, _, words)| {
            check_each(pods, |pod| {
                let status = pod.ended()?;
                assert_eq!(status["reason"], "Evicted");
                assert!(status["message"].as_str().is_some_and(|message| message.contains(words)), "{status}");
                Ok(())
            })
        })
    })
}

#[test]
fn a_fork_bomb_hurts_only_its_own_pod() -> Result<()> {
    scenario("bomb", |namespace| {
        let neighbour = namespace.start(Spec::idle("neighbour"))?;
        let bomb = "until [ -e /dev/shm/go ]; do sleep 1; done; b() { b | b & sleep 999; }; b";
        let pods = namespace.start_each_way(Spec::shell("bomb", bomb).with_main("resources", limits("1", "24Mi")))?;
        check_each(&pods, |pod| pod.sh("touch /dev/shm/go").map(drop))?;
        check_each(&pods, |pod| {
            assert_eq!(neighbour.sh("echo fine")?, "fine");
            assert_eq!(pod.ended()?["containerStatuses"][0]["state"]["terminated"]["reason"], "OOMKilled");
            Ok(())
        })
    })
}

const COUNT_THREADS: &str = "
import _thread, os, time
_thread.stack_size(1 << 16)
for count in range(6000):
    try:
        _thread.start_new_thread(time.sleep, (999,))
    except RuntimeError:
        break
print(count, flush=True)
os._exit(0)
";

#[test]
#[ignore = "long"]
fn the_kubelets_process_limit_holds_in_the_pod() -> Result<()> {
    scenario("pids", |namespace| {
        namespace.check_each_way(Spec::python("threads", "import time; time.sleep(86400)"), |pod| {
            let limit: u32 = on_node(pod, "pids.max")?.parse()?;
            let started: u32 = pod.exec("main", &["python3", "-c", COUNT_THREADS], "")?.success()?.parse()?;
            assert!((limit - 10..limit).contains(&started), "{started} of {limit}");
            Ok(())
        })
    })
}

#[test]
fn o6_page_cache_and_rewriting_clones_get_no_vm_killed() -> Result<()> {
    scenario("o6-cache", |namespace| {
        let (limit, written, clones) = short_or_long((64, 256, 2), (256, 4096, 8));
        let spec = with_scratch(Spec::idle("source"), json!({"medium": "Memory"})).memory_limit(&format!("{limit}Mi"));
        let source = namespace.start(spec)?;
        for _ in 0..written / 256 {
            source.sh("dd if=/dev/zero bs=1M count=256 >>/large")?;
        }
        let hold = |byte: u8| {
            let blocks = "/block ".repeat(limit - 16);
            format!("yes {byte} | head -c {MIB} >/block; cat {blocks} 1<>/scratch/held")
        };
        source.sh(&hold(0))?;
        let mut family =
            namespace.submit_all((1..=clones).map(|number| source.spec.fork(&format!("clone-{number}"))))?;
        family = family.into_iter().map(Pod::ready).chain([Ok(source)]).collect::<Result<_>>()?;
        check_each(&family, |pod| {
            pod.sh(&hold(1))?;
            assert_eq!(pod.sh("tail -c 2 /scratch/held; stat -c %s /large")?, format!("1\n{}", written * MIB));
            assert!(on_node(pod, "memory.events")?.contains("oom_kill 0"));
            Ok(())
        })
    })
}
