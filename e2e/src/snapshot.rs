//! Snapshots, through tiffin's kubectl plugins.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command::{bounded, run};
use crate::{Namespace, Outcome, Pod};

impl Namespace {
    /// Runs `kubectl checkpoint` or `kubectl tiffin`. kubectl takes no flag before a plugin's name.
    pub fn plugin(&self, args: &[&str]) -> Result<Outcome> {
        run(bounded("kubectl").args(args).args(["--namespace", self.name()]), "")
    }

    /// Starts a pod from a snapshot, and waits until it is ready.
    pub fn restore(&self, snapshot: &str, name: &str) -> Result<Pod<'_>> {
        self.plugin(&["tiffin", "restore", snapshot, "--name", name])?.success().context("cannot restore")?;
        self.adopt(name)?.ready()
    }

    pub fn snapshot(&self, name: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", "snapshot", name, "-o=json"])?)?)
    }
}

impl Pod<'_> {
    /// Waits until the snapshot is stored.
    pub fn checkpoint(&self, name: &str) -> Result<()> {
        let outcome = self.namespace.plugin(&["checkpoint", self.name(), "--name", name])?;
        outcome.success().map(drop).context("cannot checkpoint")
    }

    pub fn reset(&self, snapshot: &str) -> Result<()> {
        let outcome = self.namespace.plugin(&["tiffin", "reset", self.name(), "--to", snapshot])?;
        outcome.success().map(drop).context("cannot reset")
    }
}
