//! Building tiffin from the checkout, and installing it in the lab.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result};

use crate::build::{self, guest};
use crate::cluster::{Lab, Lease, Shape};
use crate::process::{Run, wait_for};
use crate::{cache, host};

const PROGRAMS: [&str; 4] = [SHIM, "tiffin-vmm", "tiffin-files", DAEMON];
pub const SHIM: &str = "containerd-shim-tiffin-v2";
const DAEMON: &str = "tiffin-node";
const AGENT: &str = "tiffin-agent";
const DAEMON_SOCKET: &str = "/run/tiffin/node.sock";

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

/// Sends the nodes whatever has been built and has changed, and applies the manifests.
pub fn install(lab: &Lab) -> Result<()> {
    let files = files()?;
    let _lock = cache::lock("install")?;
    let manifests = cache::checkout().join("manifests");
    if manifests.exists() {
        lab.inside(|| lab.state.kubectl().args(["apply", "--filename"]).arg(&manifests).quietly())?;
    }
    for node in lab.nodes() {
        let mut receipts = Vec::new();
        for (path, contents) in &files {
            let (receipt, hash) = (lab.state.installed().join(node.name()).join(path), cache::sha256(contents));
            if fs::read_to_string(&receipt).ok().as_ref() != Some(&hash) {
                eprintln!("lab: installing {path} on {}", node.name());
                lab.put(node, &format!("/opt/tiffin/{path}"), contents)?;
                receipts.push((receipt, hash));
            }
        }
        if binaries().join(DAEMON).exists() {
            let restart = format!("systemctl stop {DAEMON} && rm -f {DAEMON_SOCKET} && ");
            let script = format!("{}systemctl start {DAEMON}", if receipts.is_empty() { "" } else { &restart });
            lab.execute(node, &["sh", "-c", &script], io::empty())?;
            let listening = || Ok(lab.execute(node, &["test", "-S", DAEMON_SOCKET], io::empty()).is_ok());
            wait_for(DAEMON_SOCKET, Duration::from_secs(120), listening)
                .with_context(|| format!("see hack/lab node {} -- journalctl -u {DAEMON}", node.0))?;
        }
        receipts.into_iter().try_for_each(|(receipt, hash)| cache::write(receipt, hash))?;
    }
    Ok(())
}

/// Paths under `/opt/tiffin`, with their contents.
fn files() -> Result<Vec<(String, Vec<u8>)>> {
    let built = |name: &str| {
        let path = Some(binaries().join(name)).filter(|path| path.exists());
        if path.is_none() {
            eprintln!("lab: leaving out {name}, which has not been built");
        }
        path
    };
    let mut files = vec![("guest/vmlinux".into(), cache::read(guest::kernel()?)?)];
    if let Some(agent) = built(AGENT) {
        files.push(("guest/initrd".into(), guest::initrd(&agent)?));
    }
    for name in PROGRAMS {
        if let Some(program) = built(name) {
            files.push((format!("bin/{name}"), cache::read(program)?));
        }
    }
    Ok(files)
}
