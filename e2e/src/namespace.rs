//! A Kubernetes namespace that one test, or the demo, owns.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::command::{bounded, run};
use crate::{PATIENCE, Pod, Spec, eventually, kubectl, node};

/// It is deleted when dropped.
pub struct Namespace {
    name: String,
    /// Of every pod that it has had.
    uids: Mutex<Vec<String>>,
}

impl Namespace {
    /// Its name is `prefix` and a random ending.
    pub fn create(prefix: &str) -> Result<Self> {
        let name = format!("{prefix}-{:04x}", fastrand::u16(..));
        kubectl(&["create", "namespace", &name])?;
        let namespace = Self { name, uids: Mutex::default() };
        eventually("the default service account", || namespace.kubectl(&["get", "serviceaccount", "default"]))?;
        Ok(namespace)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        kubectl(&[&["--namespace", &self.name], args].concat())
    }

    /// Creates or updates any object.
    pub fn apply(&self, object: Value) -> Result<()> {
        run(&mut self.command(&["apply", "--validate=false", "-f-"]), &object.to_string())?.success().map(drop)
    }

    /// `kubectl` in this namespace, for a test that drives its streams.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = bounded("kubectl");
        command.args(["--namespace", &self.name]).args(args);
        command
    }

    /// Creates a pod, and waits until it is ready.
    pub fn start(&self, spec: Spec) -> Result<Pod<'_>> {
        self.submit(spec)?.ready()
    }

    pub fn submit(&self, spec: Spec) -> Result<Pod<'_>> {
        self.submit_all([spec])?.pop().context("no pod was created")
    }

    /// Creates pods in one go, and does not wait for them.
    pub fn submit_all(&self, specs: impl IntoIterator<Item = Spec>) -> Result<Vec<Pod<'_>>> {
        let specs: Vec<_> = specs.into_iter().collect();
        let list =
            json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(specs.iter().map(|spec| &spec.0))});
        let mut create = self.command(&["create", "--validate=false", "-f-", "-o=jsonpath={.metadata.uid} "]);
        let uids = run(&mut create, &list.to_string())?.success().context("cannot create pods")?;
        self.uids.lock().unwrap().extend(uids.split_whitespace().map(String::from));
        Ok(specs.into_iter().zip(uids.split_whitespace()).map(|(spec, uid)| Pod::new(self, spec, uid)).collect())
    }

    /// A pod that something else has created.
    pub fn adopt(&self, name: &str) -> Result<Pod<'_>> {
        let pod: Value = serde_json::from_str(&self.kubectl(&["get", "pod", name, "-o=json"])?)?;
        let uid = pod["metadata"]["uid"].as_str().context("the pod has no uid")?;
        self.uids.lock().unwrap().push(uid.into());
        let spec = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod["spec"]});
        Ok(Pod::new(self, Spec(spec), uid))
    }

    /// Watches the objects that `query` selects, until `judge` gives a result for one.
    pub(crate) fn watch<T>(&self, query: &[&str], what: &str, judge: impl Fn(&Value) -> Option<T>) -> Result<T> {
        let deadline = format!("--request-timeout={}s", PATIENCE.as_secs());
        let mut watch = Command::new("kubectl");
        watch.args(["--namespace", &self.name, "get", "--watch", "-o=json", &deadline]).args(query);
        let mut watch = watch.stdout(Stdio::piped()).spawn().context("cannot run kubectl")?;
        let output = std::io::BufReader::new(watch.stdout.take().context("the output is not piped")?);
        let objects = serde_json::Deserializer::from_reader(output).into_iter::<Value>();
        let result = objects.map_while(Result::ok).find_map(|object| judge(&object));
        watch.kill().and_then(|()| watch.wait())?;
        result.with_context(|| format!("waited in vain for {what}"))
    }

    /// Deletes every pod and snapshot, and checks that the node keeps nothing of the pods.
    pub fn empty(&self) -> Result<()> {
        self.kubectl(&["delete", "pods,snapshots", "--all"])?;
        node::await_nothing_left_of(&self.uids.lock().unwrap())
    }

    /// Writes down what may explain a failure.
    pub fn save_evidence(&self, folder: &Path) -> Result<()> {
        let journal = |unit| node::sh(&format!("journalctl --no-pager --lines 500 --unit {unit}"));
        std::fs::create_dir_all(folder)?;
        for (name, text) in [
            ("pods.yaml", self.kubectl(&["get", "pods", "-o=yaml"])),
            ("snapshots.yaml", self.kubectl(&["get", "snapshots", "-o=yaml"])),
            ("sandboxes.yaml", self.kubectl(&["get", "sandboxes,sandboxclaims", "-o=yaml"])),
            ("events", self.kubectl(&["events"])),
            ("logs", node::sh(&format!("tail -n 100 /var/log/pods/{}_*/*/*", self.name))),
            ("consoles", node::sh("find /run/tiffin/pods -name console -size +0 -exec tail -v -n 100 {} +")),
            ("kernel", node::sh("dmesg --level warn+ | tail -n 300")),
            ("containerd", journal("containerd")),
            ("tiffin-cri", journal("tiffin-cri")),
            ("tiffin-node", journal("tiffin-node")),
        ] {
            std::fs::write(folder.join(name), text.unwrap_or_else(|error| format!("{error:#}")))?;
        }
        Ok(())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = kubectl(&["delete", "namespace", &self.name, "--wait=false"]);
    }
}
