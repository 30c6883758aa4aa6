//! Building tiffin from the checkout, and installing it in the lab.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result};

use crate::build::{self, guest};
use crate::cluster::plan::Node;
use crate::cluster::{Lab, Lease, Shape};
use crate::process::{Run, retry};
use crate::{cache, host};

const NODE_PROGRAMS: [&str; 6] = [SHIM, "tiffin-vmm", "tiffin-files", "tiffin-pager", DAEMON, PROXY];
pub const SHIM: &str = "containerd-shim-tiffin-v2";
pub const PROXY: &str = "tiffin-cri";
pub const OPERATOR: &str = "tiffin-operator";
const DAEMON: &str = "tiffin-node";
const AGENT: &str = "tiffin-agent";

/// The services on a node, and their sockets.
const SERVICES: [(&str, &str); 2] = [(PROXY, "/run/tiffin/cri.sock"), (DAEMON, "/run/tiffin/node.sock")];
const PATIENCE: Duration = Duration::from_secs(120);

fn target_dir() -> PathBuf {
    cache::env_path("CARGO_TARGET_DIR").unwrap_or_else(|| cache::root().join("target"))
}

/// Where cargo leaves the programs.
pub fn binaries() -> PathBuf {
    target_dir().join("x86_64-unknown-linux-gnu/release")
}

/// Cargo with one profile and one set of features, so that each dependency is compiled once.
pub fn cargo(verb: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.args([verb, "--release", "--workspace"]).env("CARGO_TARGET_DIR", target_dir()).current_dir(cache::checkout());
    cargo
}

/// Installs the machine's packages, and starts the long builds that do not need cargo.
pub fn prepare() -> Result<()> {
    host::require_root()?;
    host::install_packages()?;
    // Whoever needs these asks again, and then waits for the result or meets the same error.
    thread::spawn(guest::kernel);
    thread::spawn(build::parts);
    Ok(())
}

/// A lab with this checkout's tiffin in it.
pub fn deploy(shape: &Shape) -> Result<(Lab, Lease)> {
    cargo("build").loudly()?;
    // A node boots badly beside a compiler.
    guest::kernel()?;
    let (lab, lease) = Lab::ensure(shape)?;
    install(&lab)?;
    Ok((lab, lease))
}

/// Applies the manifests, and installs whatever has been built and has changed.
pub fn install(lab: &Lab) -> Result<()> {
    let files = node_files()?;
    let _lock = cache::lock("install")?;
    apply_manifests(lab)?;
    install_operator(lab)?;
    lab.nodes().try_for_each(|node| install_on(lab, node, &files))
}

fn apply_manifests(lab: &Lab) -> Result<()> {
    lab.kubectl(&["apply", "--filename", &cache::checkout().join("manifests").to_string_lossy()])?;
    // `kubectl wait` fails on a definition that has no conditions yet.
    let established = || lab.kubectl(&["wait", "--for=condition=Established", "customresourcedefinitions", "--all"]);
    retry("the custom resources", PATIENCE, established)
}

fn install_operator(lab: &Lab) -> Result<()> {
    let (Some(program), installed) = (built(OPERATOR), lab.state.operator()) else { return Ok(()) };
    if fs::read(&installed).ok() != Some(cache::read(&program)?) {
        eprintln!("lab: installing {OPERATOR}");
        let partial = installed.with_extension("partial");
        fs::copy(program, &partial)?;
        fs::rename(partial, installed)?;
    }
    Ok(())
}

fn install_on(lab: &Lab, node: Node, files: &[(String, Vec<u8>)]) -> Result<()> {
    let (mut receipts, mut stale) = (Vec::new(), Vec::new());
    for (path, contents) in files {
        let (receipt, hash) = (lab.state.installed().join(node.name()).join(path), cache::sha256(contents));
        if fs::read_to_string(&receipt).ok().as_ref() != Some(&hash) {
            eprintln!("lab: installing {path} on {}", node.name());
            lab.put(node, &format!("/opt/tiffin/{path}"), contents)?;
            receipts.push((receipt, hash));
            // The daemon's templates hold the monitor's state, the kernel and the agent.
            stale.push(if path.ends_with(PROXY) { PROXY } else { DAEMON });
        }
    }
    for (service, socket) in SERVICES {
        let stop = format!("systemctl stop {service} && rm -f {socket} && ");
        let script = format!("{}systemctl start {service}", if stale.contains(&service) { &stop } else { "" });
        lab.execute(node, &["sh", "-c", &script], io::empty())?;
    }
    await_sockets(lab, node)?;
    receipts.into_iter().try_for_each(|(receipt, hash)| cache::write(receipt, hash))
}

pub fn await_sockets(lab: &Lab, node: Node) -> Result<()> {
    SERVICES.into_iter().try_for_each(|(service, socket)| {
        retry(socket, PATIENCE, || lab.execute(node, &["test", "-S", socket], io::empty()))
            .with_context(|| format!("see hack/lab node {} -- journalctl -u {service}", node.0))
    })
}

/// Paths under `/opt/tiffin`, with their contents.
fn node_files() -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = vec![("guest/vmlinux".into(), cache::read(guest::kernel()?)?)];
    if let Some(agent) = built(AGENT) {
        files.push(("guest/initrd".into(), guest::initrd(&agent)?));
    }
    for name in NODE_PROGRAMS {
        if let Some(program) = built(name) {
            files.push((format!("bin/{name}"), cache::read(program)?));
        }
    }
    Ok(files)
}

fn built(name: &str) -> Option<PathBuf> {
    let path = Some(binaries().join(name)).filter(|path| path.exists());
    if path.is_none() {
        eprintln!("lab: leaving out {name}, which has not been built");
    }
    path
}
