//! Checkpoints that the kubelet and crictl ask the CRI proxy for.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;
use tiffin_e2e::{Namespace, Pod, Spec, kubectl, node, scenario};

/// Prints a secret that is only in its memory, at its start and at each SIGUSR1.
const KEEP_SECRET: &str = "read secret </proc/sys/kernel/random/uuid; trap 'echo secret $secret' USR1; trap exit TERM
    echo secret $secret; sleep 86400 & while :; do wait; done";

#[test]
fn the_kubelet_and_crictl_each_give_an_archive_that_restores() -> Result<()> {
    scenario("cri", |namespace| {
        let source = namespace.start(Spec::shell("source", KEEP_SECRET))?;
        let secret = source.await_log("secret")?;
        for (name, archive) in [("kubelet", by_kubelet(namespace, &source)?), ("crictl", by_crictl(&source)?)] {
            let restored = restore(namespace, &archive, name)?;
            restored.sh("kill -USR1 1")?;
            restored.await_log(&secret)?;
        }
        Ok(())
    })
}

fn by_kubelet(namespace: &Namespace, pod: &Pod) -> Result<String> {
    let node = namespace.kubectl(&["get", "pod", pod.name(), "-o=jsonpath={.spec.nodeName}"])?;
    let path = format!("/api/v1/nodes/{node}/proxy/checkpoint/{}/{}/main", namespace.name(), pod.name());
    let answer: Value = serde_json::from_str(&kubectl(&["create", "--raw", &path, "--filename=/dev/null"])?)?;
    Ok(answer["items"][0].as_str().with_context(|| format!("the kubelet answered {answer}"))?.into())
}

fn by_crictl(pod: &Pod) -> Result<String> {
    let archive = format!("/var/tmp/{}.tar", pod.uid);
    let container = format!("$(crictl ps --quiet --label io.kubernetes.pod.uid={})", pod.uid);
    node::sh(&format!("crictl checkpoint --export {archive} {container}")).map(|_| archive)
}

/// Takes the archive off the node, as its user would.
fn restore<'a>(namespace: &'a Namespace, archive: &str, name: &str) -> Result<Pod<'a>> {
    let copy = NamedTempFile::new()?;
    let script = r#"[ "$(stat -c %U:%a "$1")" = root:600 ]; tar -tf "$1" >/dev/null; cat "$1"; rm "$1""#;
    let mut lab = Command::new(std::env::var("TIFFIN_LAB")?);
    lab.args(["node", "--", "sh", "-ec", script, "sh", archive]);
    ensure!(lab.stdin(Stdio::null()).stdout(copy.reopen()?).status()?.success(), "{archive} is no private tar");
    namespace.plugin(&["tiffin", "restore", "--from", &copy.path().to_string_lossy(), "--name", name])?.success()?;
    namespace.adopt(name)?.ready()
}
