//! Many clones, deep and wide, and what becomes of them when their source goes.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tiffin_e2e::{Pod, Spec, eventually, kubectl, node, scenario, scenario_alone, short_or_long};

use crate::subject::{self, Subject};

#[test]
fn a_fork_of_a_fork_outlives_all_its_ancestors() -> Result<()> {
    scenario("chain", |namespace| {
        let depth = short_or_long(3, 20);
        let mut pod = namespace.start(Spec::idle("g0"))?;
        for generation in 1..=depth {
            pod.sh("hostname | tee -a /dev/shm/line >>/line; sync")?;
            let clone = pod.fork(&format!("g{generation}"))?;
            std::mem::replace(&mut pod, clone).delete()?;
        }
        let ancestors = (0..depth).map(|generation| format!("g{generation}")).collect::<Vec<_>>().join("\n");
        assert_eq!(pod.sh("cat /dev/shm/line")?, ancestors);
        assert_eq!(pod.sh("dd if=/line iflag=direct bs=4096")?, ancestors);
        Ok(())
    })
}

const MEMORY: &str = "
memory = bytearray(100 << 20)
def rewrite(value):
    block = bytes([value]) * 65536
    for start in range(0, len(memory), len(block)):
        memory[start:start + len(block)] = block
    with open('/file', 'r+b' if value else 'wb') as file:
        for _ in range(128):
            file.write(block)
    os.sync()
";

#[test]
fn a_limited_source_survives_ten_forks_and_the_family_gives_all_back() -> Result<()> {
    scenario_alone("family", |namespace| {
        let source = subject::start(namespace, subject::spec("source").memory_limit("128Mi"))?;
        // The template and the image's layers exist now, and they stay.
        let before = Usage::now()?;
        source.py(MEMORY)?;
        source.py("rewrite(0)")?;
        let mut clones = Vec::new();
        for round in 0..10 {
            clones.push(source.fork(&format!("clone-{round}"))?);
            if round == 5 {
                // This makes systemd apply the pod's limit anew.
                node::sh("systemctl daemon-reload")?;
            }
            source.py(&format!("rewrite({})", round + 1))?;
        }
        let events = node::sh(&format!("cat {}/memory.events", source.cgroup()?))?;
        assert!(events.contains("oom_kill 0"), "{events}");
        let content = "set(memory[::4096]), set(open('/file', 'rb').read()[::4096])";
        assert_eq!(source.py(content)?, "({10}, {10})");
        source.delete()?;
        for (round, clone) in clones.iter().enumerate() {
            assert_eq!(clone.py(content)?, format!("({{{round}}}, {{{round}}})"));
        }

        let during = Usage::now()?;
        assert!(during.memory > before.memory + 900 && during.disk > before.disk + 60, "{before:?}, then {during:?}");
        namespace.empty()?;
        eventually("the family's memory and files to be back", || {
            let after = Usage::now()?;
            // containerd and the kubelet have grown a little, and the journal too.
            ensure!(after.memory < before.memory + 64 && after.disk < before.disk + 24, "{before:?}, then {after:?}");
            let frozen = node::sh("cat /sys/fs/cgroup/tiffin-frozen/cgroup.procs")?;
            ensure!(frozen.is_empty(), "these frozen states are left: {frozen}");
            Ok(())
        })
    })
}

/// The node's, in MiB.
#[derive(Debug)]
struct Usage {
    memory: u64,
    disk: u64,
}

impl Usage {
    fn now() -> Result<Self> {
        let sum = |script| -> Result<u64> {
            Ok(node::sh(script)?.split_whitespace().filter_map(|word| word.parse::<u64>().ok()).sum::<u64>() >> 10)
        };
        let memory = sum("grep -E '^(AnonPages|Shmem|PageTables|SecPageTables):' /proc/meminfo")?;
        Ok(Self { memory, disk: sum("df -k --output=used /var/lib/tiffin/disks")? })
    }
}

#[test]
fn o5_a_burst_of_clones_runs_or_is_refused_while_its_source_goes() -> Result<()> {
    scenario("o5-burst", |namespace| {
        let source = namespace.start(Spec::idle("source"))?;
        source.sh("echo inherited >/dev/shm/note")?;
        let burst = |name: &str, count: usize| {
            namespace.submit_all((0..count).map(|index| source.spec.fork(&format!("{name}-{index}"))))
        };
        let mut running =
            burst("early", short_or_long(4, 64))?.into_iter().map(Pod::ready).collect::<Result<Vec<_>>>()?;
        // The source goes when some clones have their VM but no container yet, and others are still asking.
        let mut late = burst("late", 2)?;
        late[0].event("Container image")?;
        late.extend(burst("last", 2)?);
        source.delete()?;
        for clone in late {
            let own = format!("--field-selector=involvedObject.uid={}", clone.uid);
            let started = eventually("a late clone to start or be refused", || {
                let events = namespace.kubectl(&["get", "events", &own, "-o=jsonpath={..message}"])?;
                let started = events.contains("Started container");
                ensure!(started || events.contains("cannot fork pod"), "its events are {events:?}");
                Ok(started)
            })?;
            if started {
                running.push(clone.ready()?);
            }
        }
        for clone in running {
            assert_eq!(clone.sh("cat /dev/shm/note; hostname")?, format!("inherited\n{}", clone.name()));
        }
        Ok(())
    })
}

#[test]
fn o5_a_clone_waits_until_the_node_has_room() -> Result<()> {
    scenario("o5-room", |namespace| {
        let room = kubectl(&["get", "nodes", "-o=jsonpath={.items[0].status.allocatable.memory}"])?;
        let most = room.strip_suffix("Ki").context("the node's memory is not in Ki")?.parse::<u64>()? * 51 / 100;
        let source = namespace.start(Spec::idle("source"))?;
        source.sh("echo inherited >/dev/shm/note")?;
        let node = namespace.kubectl(&["get", "pod", "source", "-o=jsonpath={.spec.nodeName}"])?;
        let large = |name| {
            let spec = source.spec.fork(name).with("nodeSelector", json!({"kubernetes.io/hostname": node}));
            spec.with_main("resources", json!({"requests": {"memory": format!("{most}Ki")}}))
        };
        let first = namespace.start(large("first"))?;
        let second = namespace.submit(large("second"))?;
        second.event("Insufficient memory")?;
        first.delete()?;
        assert_eq!(second.ready()?.sh("cat /dev/shm/note")?, "inherited");
        Ok(())
    })
}
