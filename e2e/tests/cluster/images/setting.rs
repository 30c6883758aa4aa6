//! Changes to the node that last as long as a test.

use anyhow::{Result, ensure};
use tiffin_e2e::{eventually, node};

/// Takes the daemon's calls of `mkfs.erofs`. For a layer that has a file `held`, it notes its process id and waits.
const HOLDING_MKFS: &str = r#"#!/bin/sh
for source; do :; done
if [ -e "$source/held" ]; then
    echo $$ >>/run/held-conversions
    for _ in $(seq 600); do [ -e /run/hold ] || break; sleep 1; done
fi
exec /usr/bin/mkfs.erofs "$@""#;

/// It is undone when dropped.
pub struct Setting {
    undo: String,
}

impl Setting {
    fn new(change: &str, undo: &str) -> Result<Self> {
        let setting = Self { undo: undo.into() };
        node::sh(change).map(|_| setting)
    }

    pub fn layer_budget(budget: &str) -> Result<Self> {
        let (folder, restart) =
            ("/run/systemd/system/tiffin-node.service.d", "systemctl daemon-reload; systemctl restart tiffin-node");
        let unit = format!("[Service]\nEnvironment=\"TIFFIN_LAYER_BUDGET={budget}\"");
        Self::new(
            &format!("mkdir -p {folder}; echo '{unit}' >{folder}/budget.conf; {restart}"),
            &format!("rm {folder}/budget.conf; {restart}"),
        )
    }

    pub fn cri_timeout(seconds: u64) -> Result<Self> {
        let (file, restart) = ("/etc/lab/kubelet.yaml", "systemctl restart kubelet");
        let edit = format!("sed -i.saved 's/^runtimeRequestTimeout:.*/runtimeRequestTimeout: {seconds}s/' {file}");
        let check = format!("grep -q '^runtimeRequestTimeout: {seconds}s' {file}");
        Self::new(&format!("{edit}; {check}; {restart}"), &format!("mv {file}.saved {file}; {restart}"))
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        let _ = node::sh(&self.undo);
    }
}

/// Makes conversions as slow as a test needs, on any hardware.
pub struct Hold {
    _mkfs: Setting,
}

impl Hold {
    pub fn start() -> Result<Self> {
        let (path, state) = ("/usr/local/bin/mkfs.erofs", "/run/hold /run/held-conversions");
        let install = format!("touch {state}; echo '{HOLDING_MKFS}' >{path}; chmod +x {path}");
        Ok(Self { _mkfs: Setting::new(&install, &format!("rm {path} {state}"))? })
    }

    /// Waits until exactly one conversion has come, and has this nice value.
    pub fn await_one_with_nice(&self, nice: i32) -> Result<()> {
        eventually("a conversion", || {
            let found = node::sh("ps -o nice= -p $(cat /run/held-conversions)")?;
            ensure!(found.trim() == nice.to_string(), "its nice value is {found}");
            Ok(())
        })
    }

    pub fn release(&self) -> Result<()> {
        node::sh("rm /run/hold").map(drop)
    }

    pub fn conversions(&self) -> Result<usize> {
        Ok(node::sh("cat /run/held-conversions")?.lines().count())
    }
}
