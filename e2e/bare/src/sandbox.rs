//! A VM with one container.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tiffin_proto::guest::{self, Container, Identity, Output, PidNamespace};
use tiffin_proto::monitor::{Layer, Template};
use tiffin_vm::agent::{Agent, Process};
use tiffin_vm::{Frozen, Home, Vm};
use tokio::time::timeout;

pub const CONTAINER: &str = "main";
const DEADLINE: Duration = Duration::from_secs(180);

pub struct Sandbox {
    pub vm: Vm,
    /// The container's first process.
    pub main: Process,
    container: Container,
    unread: Vec<u8>,
}

impl Sandbox {
    pub async fn start(template: &Template, layers: &[Layer], args: &[&str]) -> Result<Self> {
        Self::start_in(home("source")?, template, layers, args).await
    }

    pub async fn start_in(home: Home, template: &Template, layers: &[Layer], args: &[&str]) -> Result<Self> {
        let container = container(args)?;
        let (vm, main) = start(home, template, layers, container.clone(), false).await?;
        Ok(Self { vm, main, container, unread: Vec::new() })
    }

    pub async fn fork(&self) -> Result<Self> {
        self.thaw(self.vm.freeze().await?, home("clone")?).await
    }

    /// Makes a clone of a state that was frozen from this sandbox.
    pub async fn thaw(&self, frozen: Frozen, home: Home) -> Result<Self> {
        let (vm, container) = (frozen.thaw(home).await?, self.container.clone());
        let main = adopt(vm.agent(), container.clone(), false).await?;
        Ok(Self { vm, main, container, unread: Vec::new() })
    }

    pub async fn sh(&self, script: &str) -> Result<String> {
        sh(self.vm.agent(), script).await
    }

    /// The next line that the first process prints, on either stream.
    pub async fn line(&mut self) -> Result<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(String::from_utf8(self.unread.drain(..=end).collect())?.trim_end().into());
            }
            match timeout(DEADLINE, self.main.next()).await.context("the container prints no line")?? {
                Output::Stdout(bytes) | Output::Stderr(bytes) => self.unread.extend(bytes),
                Output::Exit(exit) => bail!("the container has ended: {exit:?}"),
            }
        }
    }
}

/// A new VM, and the first process of its container.
pub async fn start(
    home: Home,
    template: &Template,
    layers: &[Layer],
    container: Container,
    stdin: bool,
) -> Result<(Vm, Process)> {
    let vm = Frozen::load(&crate::install(), template.clone(), None).await?.thaw(home).await?;
    let main = create(vm.agent(), container, vm.attach(layers.to_vec()).await?, stdin).await?;
    Ok((vm, main))
}

/// Makes the container and runs it, in one round trip.
pub async fn create(agent: &Agent, container: Container, layers: Vec<guest::Layer>, stdin: bool) -> Result<Process> {
    Ok(tokio::try_join!(biased; agent.create(container, layers), agent.start(CONTAINER, stdin))?.1)
}

/// Takes over a clone's container and releases it, in one round trip.
pub async fn adopt(agent: &Agent, container: Container, stdin: bool) -> Result<Process> {
    Ok(tokio::try_join!(biased; agent.adopt(container), agent.start(CONTAINER, stdin))?.1)
}

/// Gives the script's output, trimmed, and fails if it does.
pub async fn sh(agent: &Agent, script: &str) -> Result<String> {
    let run = timeout(DEADLINE, agent.run(CONTAINER, &["sh", "-c", script])).await;
    let finished = run.with_context(|| format!("`{script}` does not end"))??;
    ensure!(finished.exit.code == 0, "`{script}`: {:?}: {}", finished.exit, String::from_utf8_lossy(&finished.stderr));
    Ok(String::from_utf8(finished.stdout)?.trim().into())
}

/// With no network, and in the caller's cgroup.
pub fn home(hostname: &str) -> Result<Home> {
    let identity = Identity { hostname: hostname.into(), network: None };
    Ok(Home { identity, tap: None, console: tempfile::tempfile()?, cgroup: None })
}

/// Root, with the kernel's usual file systems and a writable root.
pub fn container(args: &[&str]) -> Result<Container> {
    let mount = |kind, destination| json!({ "type": kind, "source": kind, "destination": destination });
    let spec = json!({
        "ociVersion": "1.2.0",
        "root": { "path": "rootfs", "readonly": false },
        "process": {
            "args": args,
            "cwd": "/",
            "env": ["PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"],
            "user": { "uid": 0, "gid": 0 },
        },
        "mounts": [mount("proc", "/proc"), mount("sysfs", "/sys"), mount("tmpfs", "/dev"), mount("tmpfs", "/dev/shm")],
        "linux": {},
    });
    let spec = serde_json::from_value(spec)?;
    Ok(Container { name: CONTAINER.into(), spec, mounts: Vec::new(), pid_namespace: PidNamespace::Own, disk: 0 })
}
