//! The rows that go through the Kubernetes API.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;
use tiffin_e2e::{BUSYBOX, Namespace, PYTHON, Pod, Spec};

use crate::job::{IDLE, Job, Sample, Trial};
use crate::remote::Node;
use crate::report::Measured;

/// Gives a pod the VM that the peer has: one vCPU and 1 GiB.
pub fn sized(spec: Spec) -> Spec {
    spec.with_main("resources", json!({"limits": {"memory": "900Mi"}, "requests": {"memory": "16Mi"}}))
}

pub fn density(node: &mut Node, clones: usize) -> Result<Measured> {
    let namespace = Namespace::create("bench")?;
    let source = namespace.start(sized(Spec::new("source", BUSYBOX, &IDLE)))?;
    run_command(&source)?;
    node.run(&Job::MarkMemory)?;
    let pods = fork_all(&namespace, &source, (0..clones).map(|n| format!("clone-{n}")))?;
    pods.iter().try_for_each(run_command)?;
    let tiffin = footprints(node, &pods)?;
    namespace.empty()?;
    let peer = node.repeat(node.peer, Trial::Density { clones }, 1)?;
    Ok(Measured { unit: "MiB", tiffin, peer, peer_name: node.peer.name() })
}

/// Creates the clones in one go, and waits until all are ready.
pub fn fork_all<'a>(
    namespace: &'a Namespace,
    source: &Pod,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<Pod<'a>>> {
    let specs = names.into_iter().map(|name| source.spec.fork(name.as_ref()));
    namespace.submit_all(specs)?.into_iter().map(Pod::ready).collect()
}

/// The memory of each of the pods that were made since [`Job::MarkMemory`], with its shim.
pub fn footprints(node: &mut Node, pods: &[Pod]) -> Result<Vec<Sample>> {
    let processes = pods.iter().map(|pod| Ok(vec![pod.monitor_pid()?, pod.shim_pid()?]));
    node.run(&Job::Footprints(processes.collect::<Result<_>>()?))
}

/// The runc pod has the same image, and is spared from building the source's state.
pub fn fork(mib: usize, runs: usize) -> Result<Measured> {
    let namespace = Namespace::create("bench")?;
    let program = format!("import signal; state = b'x' * ({mib} << 20); print('full'); signal.pause()");
    let source = namespace.start(sized(Spec::python("source", &program)))?;
    source.await_log("full")?;

    let time = |spec| {
        let began = Instant::now();
        let pod = namespace.start(spec)?;
        let ready = began.elapsed();
        run_command(&pod)?;
        let sample = Sample::time(began.elapsed()).note_time("until ready", ready);
        pod.delete().map(|()| sample)
    };
    let (mut tiffin, mut peer) = (Vec::new(), Vec::new());
    for run in 0..runs {
        tiffin.push(time(source.spec.fork(&format!("clone-{run}")))?);
        peer.push(time(sized(Spec::new(&format!("runc-{run}"), PYTHON, &IDLE)).under_runc())?);
    }
    namespace.empty()?;
    Ok(Measured { unit: "ms", tiffin, peer, peer_name: "runc" })
}

/// Runs a job on the containers of two idle pods: tiffin's, and runc's.
pub fn with_idle_pods(node: &mut Node, job: impl FnOnce([String; 2]) -> Job) -> Result<Vec<Sample>> {
    let namespace = Namespace::create("bench")?;
    let start = |spec| {
        let status = namespace.start(spec)?.status()?;
        let id = status["containerStatuses"][0]["containerID"].as_str().and_then(|id| id.strip_prefix("containerd://"));
        id.map(String::from).context("the pod's status names no container")
    };
    let spec = sized(Spec::new("idle", BUSYBOX, &IDLE));
    let containers = [start(spec.clone())?, start(spec.control())?];
    let samples = node.run(&job(containers))?;
    namespace.empty().map(|()| samples)
}

pub fn run_command(pod: &Pod) -> Result<()> {
    pod.exec("main", &["true"], "")?.success().map(drop)
}
