//! `hack/demo`: forks a running Python pod three times, checks the clones, and shows what that cost.
//! Then it suspends a Sandbox.

use std::collections::BTreeSet;
use std::io::{Write, read_to_string};
use std::net::TcpStream;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tiffin_bench::job::{Job, Sample, Trial};
use tiffin_bench::remote::{Baseline, Node, describe_node};
use tiffin_bench::report::{Measured, figure};
use tiffin_bench::{pods, rows};
use tiffin_e2e::{Namespace, PATIENCE, Pod, Spec, has_agent_sandbox, run};

const PROGRAM: &str = include_str!("state.py");
/// As in the program.
const MIB: usize = 256;
const PORT: u16 = 7000;
const CLONES: [&str; 3] = ["clone-a", "clone-b", "clone-c"];

/// Forks a running pod in the lab, and shows what that cost
#[derive(Parser)]
#[command(bin_name = "hack/demo")]
struct Arguments {
    #[command(flatten)]
    baseline: Baseline,
}

fn main() -> Result<()> {
    let mut node = Node::connect(&Arguments::parse().baseline)?;
    println!("{}", describe_node()?);
    let footprints = fork_a_pod(&mut node)?;
    compare(&mut node, footprints)?;
    suspend_a_sandbox()
}

fn suspend_a_sandbox() -> Result<()> {
    println!(
        "\n6. Upstream's agent-sandbox fills a pool from a SandboxTemplate, and its SDK claims and suspends a Sandbox."
    );
    if !has_agent_sandbox()? {
        println!("   SKIPPED: this lab lacks agent-sandbox; see docs/lab.md.");
        return Ok(());
    }
    let namespace = Namespace::create("demo")?;
    run(&mut namespace.command(&["apply", "-f-"]), include_str!("../../../../examples/sandbox-pool.yaml"))?
        .success()?;
    namespace.await_pool("agent")?;
    let mut python = Command::new("python");
    let story = run(python.args(["-c", include_str!("../../../../examples/sandbox.py"), namespace.name()]), "")?;
    story.success()?.lines().for_each(|line| println!("   {line}"));
    namespace.delete_sandboxes().and_then(|()| namespace.empty())
}

/// Gives the memory of each clone.
fn fork_a_pod(node: &mut Node) -> Result<Vec<Sample>> {
    println!("\n1. A pod with runtimeClassName: tiffin computes {MIB} MiB of state in Python.");
    let namespace = Namespace::create("demo")?;
    let source = namespace.start(pods::sized(Spec::python("source", PROGRAM)))?;
    source.await_log("computed")?;
    let before = ask(&source, "start")?;

    println!("\n2. Three pods are created with the annotation tiffin.dev/fork-from: source.");
    node.run(&Job::MarkMemory)?;
    let began = Instant::now();
    let clones = pods::fork_all(&namespace, &source, CLONES)?;
    println!("   All are ready after {:.1?}.", began.elapsed());
    for pause in pauses(&namespace)? {
        println!("   The source {pause}.");
    }
    let footprints = pods::footprints(node, &clones)?;
    for (clone, footprint) in clones.iter().zip(&footprints) {
        let mib = figure(footprint.value);
        println!("   {} has {mib} MiB of private memory, and shares the rest.", clone.name());
    }

    println!("\n3. Each clone has the running process and its state, at an address of its own.");
    for clone in &clones {
        ensure!(ask(clone, "")? == before, "{} does not have the source's state", clone.name());
    }

    println!("\n4. Each pod goes its own way, and sees no other's change.");
    let mut checksums = BTreeSet::from([before.checksum]);
    for (pod, word) in clones.iter().chain([&source]).zip(["north", "east", "south", "west"]) {
        let state = ask(pod, word)?;
        let own_way = state.history == ["start", word] && checksums.insert(state.checksum);
        ensure!(own_way, "{} has not gone its own way", pod.name());
    }
    namespace.empty()?;
    Ok(footprints)
}

#[derive(PartialEq)]
struct State {
    checksum: String,
    history: Vec<String>,
}

/// Sends the pod's program a word, and prints its answer.
fn ask(pod: &Pod, word: &str) -> Result<State> {
    let (name, ip) = (pod.name(), *pod.ips.first().context("the pod has no address")?);
    let exchange = || {
        let mut stream = TcpStream::connect_timeout(&(ip, PORT).into(), PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        writeln!(stream, "{word}")?;
        read_to_string(stream)
    };
    let answer = exchange().with_context(|| format!("{name} does not answer at {ip}"))?;
    let mut words = answer.split_whitespace().map(String::from);
    ensure!(words.next().is_some_and(|host| host == name), "{name} answers as another: {answer:?}");
    let checksum = words.next().with_context(|| format!("{name} gives no checksum"))?;
    let history = Vec::from_iter(words);
    println!("   {name:<8} {ip:<13} checksum {checksum}   history: {}", history.join(", "));
    Ok(State { checksum, history })
}

/// What the source's shim has logged about each freeze.
fn pauses(namespace: &Namespace) -> Result<Vec<String>> {
    let pod = format!("pod {}/source ", namespace.name());
    let search = format!("journalctl --unit containerd --output cat | grep -o '{pod}paused for [^\"]*'");
    let lines = tiffin_e2e::node::sh(&search).context("the shim has logged no pause")?;
    Ok(lines.lines().map(|line| line.trim_start_matches(&pod).into()).collect())
}

fn compare(node: &mut Node, footprints: Vec<Sample>) -> Result<()> {
    let peer_name = node.peer.name();
    println!("\n5. Beside a snapshot and restore by {peer_name}, with the same guest kernel (one run):");
    println!("   {:<42} {:>10} {peer_name:>13}", "", "tiffin");
    let show = |what: &str, measured: Measured| {
        let [tiffin, peer] = measured.medians();
        let ratio = figure(peer / tiffin);
        let [tiffin, peer] = [tiffin, peer].map(|value| format!("{} {}", figure(value), measured.unit));
        println!("   {what:<42} {tiffin:>10} {peer:>13} {ratio:>6}x");
    };
    let pause = rows::compare(node, Trial::Pause { mib: MIB, forks: 1 }, 1)?;
    show(&format!("longest stall of a VM with {MIB} MiB dirty"), pause);
    let fork = rows::compare(node, Trial::Fork { mib: MIB, clones: 1 }, 1)?;
    show("from its fork to a command in the clone", fork);
    let peer = node.repeat(node.peer, Trial::Density { clones: CLONES.len() }, 1)?;
    show("memory of an idle clone", Measured { unit: "MiB", tiffin: footprints, peer, peer_name });
    Ok(())
}
