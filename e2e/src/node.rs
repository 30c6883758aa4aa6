//! The lab's first node, for what no user's door shows.

use anyhow::{Context, Result, ensure};

use crate::command::{bounded, run};
use crate::eventually;

/// Runs a script as root, and fails if any of its commands does.
pub fn sh(script: &str) -> Result<String> {
    lab(&["node", "--", "sh", "-ec", script]).with_context(|| format!("on the node: {script}"))
}

/// Cuts its power, and waits until it is back.
pub fn reboot() -> Result<()> {
    lab(&["reboot"]).map(drop).context("cannot reboot the node")
}

fn lab(args: &[&str]) -> Result<String> {
    let lab = std::env::var("TIFFIN_LAB").context("TIFFIN_LAB is not set: run this under `hack/lab run`")?;
    run(bounded(&lab).args(args), "")?.success()
}

/// A shell pattern for the cgroup of the pod with this uid, whatever its QoS class.
pub(crate) fn cgroup_patterns(uid: &str) -> String {
    let slice = format!("*pod{}.slice", uid.replace('-', "_"));
    format!("/sys/fs/cgroup/kubepods.slice/{slice} /sys/fs/cgroup/kubepods.slice/*/{slice}")
}

/// Waits until these pods have no cgroup, and so no monitor, and until every shim and file
/// on the node belongs to a sandbox that containerd still has.
pub fn await_nothing_left_of(uids: &[String]) -> Result<()> {
    let cgroups = uids.iter().map(|uid| cgroup_patterns(uid)).collect::<Vec<_>>().join(" ");
    let script = format!(
        r#"exists() {{ [ -e "$1" ]; }}
        for cgroup in {cgroups}; do ! exists "$cgroup" || echo "$cgroup"; done
        for entry in /run/tiffin/pods/*; do
            if [ -L "$entry" ]; then exists "$entry" || echo "$entry"
            elif exists "$entry"; then exists /run/*/*.task/*/"${{entry##*/}}"* || echo "$entry"
            fi
        done
        pgrep -af '^/opt/tiffin/bin/containerd-shim' | while read -r shim; do
            id=${{shim##* -id }}
            exists /run/*/*.task/*/"${{id%% *}}" || echo "$shim"
        done"#
    );
    eventually("the node to be clean", || {
        let left = sh(&script)?;
        ensure!(left.is_empty(), "these are left:\n{left}");
        Ok(())
    })
}
