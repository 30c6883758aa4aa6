//! Debian file trees.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::process::{Run, cmd, contained};
use crate::{cache, host};

pub const SUITE: &str = "trixie";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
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

/// Unpacks the upstream archive of a source package, without touching this machine's apt state.
pub fn upstream_source(package: &str, out: &Path) -> Result<()> {
    let [apt, list, indexes] = [".apt", ".apt/sources.list", ".apt/lists"].map(|path| out.join(path));
    cache::empty_dir(&indexes.join("partial"))?;
    cache::write(&list, format!("deb-src [signed-by={KEYRING}] {} {SUITE} main\n", host::debian_mirror()?))?;
    let places = [
        ("Etc::SourceList", &*list),
        ("Etc::SourceParts", Path::new("/dev/null")),
        ("State::Lists", &indexes),
        ("Cache", &apt),
    ];
    let options = places.map(|(name, path)| format!("-oDir::{name}={}", path.display()));
    cmd!("apt-get", "update").args(&options).quietly()?;
    cmd!("apt-get", "source", "--download-only", package).args(&options).current_dir(&apt).quietly()?;
    let archive = cache::entries(&apt, |name| name.ends_with(".orig.tar.xz"))?;
    cmd!("tar", "--extract", "--strip-components=1", "--directory", out, "--file").args(archive).quietly()
}

fn bootstrap(variant: &str, packages: &str, out: &Path) -> Result<()> {
    contained()
        .args(["mmdebstrap", "--mode=root", "--variant", variant, "--include", packages])
        .args([&format!("--keyring={KEYRING}"), "--dpkgopt=force-unsafe-io"])
        .args(["doc", "man", "locale"].map(|dir| format!("--dpkgopt=path-exclude=/usr/share/{dir}/*")))
        .arg(SUITE)
        .arg(out)
        .arg(format!("deb {} {SUITE} main", host::debian_mirror()?))
        .quietly()
}
