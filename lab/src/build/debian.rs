//! Debian file trees.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::{Run, contained};
use crate::{cache, host};

pub const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

const SUITE: &str = "trixie";
const NODE_PACKAGES: &str = "systemd,systemd-sysv,dbus,kmod,linux-image-cloud-amd64,busybox-static,catatonit,\
    libseccomp2,nftables,iptables,conntrack,erofs-utils,e2fsprogs,dmsetup,iproute2,procps,strace,linux-perf,curl,\
    qemu-system-x86";
const PYTHON_PACKAGES: &str = "python3,python-is-python3,python3-numpy,git,curl,ca-certificates,procps,iproute2";

/// A node's operating system.
pub fn node() -> Result<PathBuf> {
    cache::product("debian-node", &[SUITE, NODE_PACKAGES], |out| bootstrap("minbase", NODE_PACKAGES, out))
}

/// The contents of the Python image.
pub fn python() -> Result<PathBuf> {
    essential("python", PYTHON_PACKAGES)
}

/// The contents of an image: these packages, and no more than Debian needs to run them.
pub fn essential(name: &str, packages: &str) -> Result<PathBuf> {
    cache::product(&format!("debian-{name}"), &[SUITE, packages], |out| bootstrap("essential", packages, out))
}

/// A tree with `docker-registry`. Installed on the host, it would start a service there.
pub fn registry() -> Result<PathBuf> {
    cache::product("debian-registry", &[SUITE], |out| extract("docker-registry", out))
}

/// Runs a tree's program on the host, with the tree's own libraries.
pub fn program(tree: &Path, name: &str) -> Command {
    let libraries = tree.join(LIBRARIES);
    let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(libraries).arg(tree.join("usr/bin").join(name));
    command
}

/// Unpacks a package and its dependencies, without installing them.
pub fn extract(package: &str, out: &Path) -> Result<()> {
    bootstrap("extract", package, out)
}

fn bootstrap(variant: &str, packages: &str, out: &Path) -> Result<()> {
    contained()
        .args(["mmdebstrap", "--mode=root", "--variant", variant, "--include", packages])
        .args(["--keyring=/usr/share/keyrings/debian-archive-keyring.gpg", "--dpkgopt=force-unsafe-io"])
        .args(["doc", "man", "locale"].map(|dir| format!("--dpkgopt=path-exclude=/usr/share/{dir}/*")))
        .arg(SUITE)
        .arg(out)
        .arg(format!("deb {} {SUITE} main", host::debian_mirror()?))
        .quietly()
}
