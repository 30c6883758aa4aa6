//! A pod that has been created.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::command::run;
use crate::{Namespace, Outcome, Spec, eventually, node};

pub struct Pod<'a> {
    pub(crate) namespace: &'a Namespace,
    pub spec: Spec,
    pub uid: String,
    /// IPv4 first. Known once the pod is ready.
    pub ips: Vec<IpAddr>,
}

impl<'a> Pod<'a> {
    pub(crate) fn new(namespace: &'a Namespace, spec: Spec, uid: &str) -> Self {
        Self { namespace, spec, uid: uid.into(), ips: Vec::new() }
    }

    pub fn name(&self) -> &str {
        self.spec.name()
    }

    /// Starts a clone, and waits until it is ready.
    pub fn fork(&self, name: &str) -> Result<Pod<'a>> {
        self.namespace.start(self.spec.fork(name))
    }

    pub fn ready(mut self) -> Result<Self> {
        self.ips = self.await_status("be ready", |status| {
            if has_ended(status) {
                return Some(Err(anyhow!("pod {} has ended: {}", self.name(), status["containerStatuses"])));
            }
            status["conditions"].as_array()?.iter().find(|it| it["type"] == "Ready" && it["status"] == "True")?;
            status["podIPs"].as_array()?.iter().map(|it| it["ip"].as_str()?.parse().ok()).collect::<Option<_>>().map(Ok)
        })??;
        Ok(self)
    }

    /// Waits until the pod has ended, and gives its status.
    pub fn ended(&self) -> Result<Value> {
        self.await_status("end", |status| has_ended(status).then(|| status.clone()))
    }

    pub fn await_status<T>(&self, to: &str, judge: impl Fn(&Value) -> Option<T>) -> Result<T> {
        self.namespace
            .watch(&["pod", self.name()], &format!("pod {} to {to}", self.name()), |pod| judge(&pod["status"]))
    }

    /// Waits until `judge` accepts the status of a container of any kind, and gives that status.
    pub fn await_container(&self, name: &str, to: &str, judge: impl Fn(&Value) -> bool) -> Result<Value> {
        self.await_status(&format!("see container {name} {to}"), |status| {
            let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
            let mut all = lists.into_iter().filter_map(|list| status[list].as_array()).flatten();
            all.find(|it| it["name"] == name && judge(it)).cloned()
        })
    }

    /// Waits until a container has ended, and gives its exit code, reason and message.
    pub fn await_end_of(&self, container: &str) -> Result<Value> {
        let mut status = self.await_container(container, "end", |it| it["state"]["terminated"].is_object())?;
        Ok(status["state"]["terminated"].take())
    }

    /// Begins to stop the pod as a deletion does, but keeps its status and logs.
    pub fn stop(&self) -> Result<()> {
        self.namespace.kubectl(&["patch", "pod", self.name(), "-p", r#"{"spec": {"activeDeadlineSeconds": 1}}"#])?;
        Ok(())
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.namespace.kubectl(&["get", "pod", self.name(), "-o=jsonpath={.status}"])?)?)
    }

    /// Waits for an event whose message holds `words`, and gives the message.
    pub fn event(&self, words: &str) -> Result<String> {
        let own = format!("--field-selector=involvedObject.uid={}", self.uid);
        self.namespace.watch(&["events", &own], &format!("pod {} to have the event {words:?}", self.name()), |event| {
            event["message"].as_str().filter(|message| message.contains(words)).map(String::from)
        })
    }

    /// Runs a script in the main container, and fails if any of its commands does.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.sh_in("main", script)
    }

    pub fn sh_in(&self, container: &str, script: &str) -> Result<String> {
        self.exec(container, &["sh", "-ec", script], "")?
            .success()
            .with_context(|| format!("in pod {}: {script}", self.name()))
    }

    pub fn exec(&self, container: &str, command: &[&str], input: &str) -> Result<Outcome> {
        let stdin = format!("--stdin={}", !input.is_empty());
        run(self.namespace.command(&["exec", self.name(), "--container", container, &stdin, "--"]).args(command), input)
    }

    pub fn logs(&self, container: &str) -> Result<String> {
        self.namespace.kubectl(&["logs", self.name(), "--container", container])
    }

    /// Waits until the main container has printed `words`, and gives all that it has printed.
    pub fn await_log(&self, words: &str) -> Result<String> {
        eventually(&format!("pod {} to print {words:?}", self.name()), || {
            let logs = self.logs("main")?;
            ensure!(logs.contains(words), "it has printed {logs:?}");
            Ok(logs)
        })
    }

    /// Takes `key=value`, or `key-` to remove one.
    pub fn annotate(&self, change: &str) -> Result<()> {
        self.namespace.kubectl(&["annotate", "pod", self.name(), "--overwrite", change]).map(drop)
    }

    /// Waits until the pod is gone.
    pub fn delete(self) -> Result<()> {
        self.namespace.kubectl(&["delete", "pod", self.name()]).map(drop)
    }

    /// The pod's cgroup on the node.
    pub fn cgroup(&self) -> Result<String> {
        let patterns = node::cgroup_patterns(&self.uid);
        node::sh(&format!("for path in {patterns}; do [ ! -e $path ] || {{ echo $path; exit; }}; done; false"))
    }

    pub fn monitor_pid(&self) -> Result<u32> {
        let find = "pgrep -x tiffin-vmm | grep -xFf cgroup.procs";
        node::sh(&format!("cd {}/tiffin-*; {find}", self.cgroup()?))?.parse().context("not exactly one monitor")
    }

    /// The monitor's cgroup is named after the sandbox, whose id is among the shim's arguments.
    pub fn shim_pid(&self) -> Result<u32> {
        let find = "pgrep -f \"^/opt/tiffin/bin/containerd-shim.* -id ${PWD##*-}\"";
        node::sh(&format!("cd {}/tiffin-*; {find}", self.cgroup()?))?.parse().context("not exactly one shim")
    }
}

fn has_ended(status: &Value) -> bool {
    status["phase"] == "Succeeded" || status["phase"] == "Failed"
}
