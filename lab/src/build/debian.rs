//! Debian file trees.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::process::{Run, contained};
use crate::{cache, host};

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
    cache::product("debian-python", &[SUITE, PYTHON_PACKAGES], |out| bootstrap("essential", PYTHON_PACKAGES, out))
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
