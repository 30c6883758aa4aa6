//! The disk that every node boots from. It holds programs and images; settings arrive at boot.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache;
use crate::process::{Run, cmd, contained};

/// The disk is sparse, and so is what a running node writes.
const SIZE: &str = "64G";

const CNI_PLUGINS: [&str; 5] = ["bridge", "host-local", "loopback", "portmap", "ptp"];

/// Unpacks the node's settings from its second disk.
const INIT: &str = "#!/bin/sh
mount -o remount,rw,noatime,noinit_itable / && tar -xf /dev/vdb -C / --no-overwrite-dir && exec /sbin/init
";

/// Runs the node's containerd at native speed, to spare every node the unpacking.
const IMPORT_IMAGES: &str = r#"
set -e
tree=$1; shift
mount -t tmpfs tmpfs /run
echo 'version = 3
disabled_plugins = ["io.containerd.cri.v1.runtime", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]' >/run/containerd.toml
"$tree/usr/local/bin/containerd" --config /run/containerd.toml --root "$tree/var/lib/containerd" --log-level error &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.1; done
for archive; do "$tree/usr/local/bin/ctr" --namespace k8s.io images import --local "$archive"; done
kill $!; wait
"#;

/// A directory with `disk`, `vmlinuz` and `initrd.img`. All that is in the directories `programs` goes on the `PATH`.
pub fn node(system: &Path, kubernetes: &Path, programs: &[PathBuf], images: &[PathBuf]) -> Result<PathBuf> {
    let inputs = format!("{system:?} {kubernetes:?} {programs:?} {images:?}");
    cache::product("node", &[include_str!("disk.rs"), &inputs], |out| {
        let tree = out.join("tree");
        cmd!("cp", "--archive", system, tree).quietly()?;
        for name in ["vmlinuz", "initrd.img"] {
            fs::copy(tree.join(name), out.join(name))?;
        }
        let (bin, cni) = (tree.join("usr/local/bin"), tree.join("opt/cni/bin"));
        for dir in programs {
            cmd!("install", "-Dt", bin).args(cache::entries(dir, |_| true)?).quietly()?;
        }
        cmd!("install", "-Dt", bin, "kubelet", "kube-proxy", "runc").current_dir(kubernetes).quietly()?;
        cmd!("install", "-Dt", cni).args(CNI_PLUGINS).current_dir(kubernetes).quietly()?;
        let init = tree.join("usr/sbin/lab-init");
        fs::write(&init, INIT)?;
        fs::set_permissions(&init, fs::Permissions::from_mode(0o755))?;
        let archives = images.iter().map(|dir| cache::entries(dir, |_| true)).collect::<Result<Vec<_>>>()?.concat();
        contained().args(["sh", "-c", IMPORT_IMAGES, "import"]).arg(&tree).args(archives).quietly()?;
        cmd!("mke2fs", "-t", "ext4", "-m", "0", "-d", tree, out.join("disk"), SIZE).quietly()?;
        Ok(fs::remove_dir_all(tree)?)
    })
}
