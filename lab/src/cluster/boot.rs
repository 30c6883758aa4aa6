//! Waiting for a node to come up, and resetting it.

use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Result, ensure};
use serde_json::json;

use super::Lab;
use super::plan::Node;
use super::qmp::Qmp;
use crate::process::wait_for;

pub const START_TIMEOUT: Duration = Duration::from_secs(600);

/// The node's boot, whether it is ready, and its taints, which go some time after it is.
const STATUS: &str =
    r#"--output=jsonpath={.status.nodeInfo.bootID} {.status.conditions[?(@.type=="Ready")].status}{.spec.taints}"#;

impl Lab {
    /// A hard reset: the node keeps only what has reached its disk.
    pub fn reboot(&self, node: Node) -> Result<()> {
        let console_length = || fs::metadata(self.state.log(&node.name())).map(|log| log.len()).ok();
        let mut qemu = self.inside(|| Qmp::connect(&node.name()))?;
        qemu.call("set-action", json!({"reboot": "reset"}))?;
        // Once stopped, the old kernel prints no more.
        qemu.call("stop", json!({}))?;
        let printed = console_length();
        qemu.call("system_reset", json!({}))?;
        qemu.call("cont", json!({}))?;
        // The firmware resets the machine once more. Any later reset is a crash, and has to end the lab.
        let started = self.wait_for(&format!("the kernel of {}", node.name()), || console_length() > printed);
        started.and(qemu.call("set-action", json!({"reboot": "shutdown"})))?;
        self.await_boot(node)?;
        self.await_services(node)
    }

    pub(super) fn await_boot(&self, node: Node) -> Result<()> {
        self.wait_for(&format!("{} to boot", node.name()), || self.execute(node, &["true"], io::empty()).is_ok())?;
        // The firmware's clock is only right to the second.
        let now = format!("--set=@{}", SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
        self.execute(node, &["date", &now], io::empty()).map(drop)
    }

    pub(super) fn await_services(&self, node: Node) -> Result<()> {
        let boot = self.execute(node, &["cat", "/proc/sys/kernel/random/boot_id"], io::empty())?;
        let (name, ready) = (node.name(), format!("{} True", boot.trim()));
        let takes_pods = || self.kubectl(&["get", "node", &name, STATUS]).is_ok_and(|status| status == ready);
        self.wait_for(&format!("{name} to take pods"), takes_pods)?;
        let tables = || self.execute(node, &["nft", "list", "tables"], io::empty());
        ["kube-proxy", "kube-network-policies"].into_iter().try_for_each(|daemon| {
            self.wait_for(&format!("{daemon} on {name}"), || tables().is_ok_and(|tables| tables.contains(daemon)))
        })
    }

    /// Gives up if the lab ends.
    pub(super) fn wait_for(&self, what: &str, ready: impl Fn() -> bool) -> Result<()> {
        wait_for(what, START_TIMEOUT, || {
            ensure!(self.state.supervisor().is_some(), self.state.cause_of_end()?);
            Ok(ready())
        })
    }
}
