//! Upstream programs, from conda-forge, the Go module proxy and PyPI.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{Run, cmd};
use crate::{cache, host};

const CONDA_PACKAGES: &str =
    "kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 cni-plugins=1.3.0 runc=1.4.1 coredns=1.8.4";
const CONDA_PROGRAMS: &str = "bin/etcd bin/kube-apiserver bin/kube-controller-manager bin/kube-scheduler bin/kubectl \
    bin/kubelet bin/kube-proxy bin/runc bin/coredns lib/cni/bridge lib/cni/host-local lib/cni/loopback lib/cni/portmap \
    lib/cni/ptp";

const CONTAINERD: &str = "v2.3.4";
const CRICTL: &str = "sigs.k8s.io/cri-tools/cmd/crictl@v1.34.0";
const NETWORK_POLICIES: &str = "sigs.k8s.io/kube-network-policies/cmd@v0.7.0";
const GO_FLAGS: &[&str] = &[
    "-trimpath",
    "-gcflags=all=-dwarf=false",
    "-ldflags=-s -w",
    "-tags=no_btrfs,no_devmapper,no_zfs,no_aufs,no_tracing",
];

const PYTHON_PACKAGES: &[&str] = &["ruff==0.16.9", "mypy", "k8s-agent-sandbox[grpc]==1.0.11"];

/// A directory with etcd, Kubernetes, CoreDNS, runc and the CNI plugins.
pub fn kubernetes() -> Result<PathBuf> {
    cache::product("kubernetes", &[CONDA_PACKAGES, CONDA_PROGRAMS], |out| {
        host::require(
            "micromamba",
            "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html",
        )?;
        let prefix = out.join("prefix");
        cmd!("micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge", "--prefix", prefix)
            .args(CONDA_PACKAGES.split_whitespace())
            .quietly()?;
        cmd!("mv", "--target-directory", out).args(CONDA_PROGRAMS.split_whitespace()).current_dir(&prefix).quietly()?;
        Ok(fs::remove_dir_all(prefix)?)
    })
}

/// A directory with containerd, its runc shim, ctr and crictl.
pub fn containerd() -> Result<PathBuf> {
    cache::product("containerd", &[CONTAINERD, CRICTL, &GO_FLAGS.join(" ")], |out| {
        let programs = ["containerd", "containerd-shim-runc-v2", "ctr"];
        go_install(&programs.map(|name| format!("github.com/containerd/containerd/v2/cmd/{name}@{CONTAINERD}")), out)?;
        go_install(&[CRICTL], out)
    })
}

/// A directory with kube-network-policies, since the CNI plugins enforce no NetworkPolicy.
pub fn network_policies() -> Result<PathBuf> {
    cache::product("network-policies", &[NETWORK_POLICIES, &GO_FLAGS.join(" ")], |out| {
        go_install(&[NETWORK_POLICIES], out)?;
        Ok(fs::rename(out.join("cmd"), out.join("kube-network-policies"))?)
    })
}

/// Builds static programs of one module into `out`.
pub fn go_install(packages: &[impl AsRef<OsStr>], out: &Path) -> Result<()> {
    go("install")?.args(packages).env("GOBIN", out).quietly()
}

/// The directory with a module's source.
pub fn go_source(module: &str) -> Result<PathBuf> {
    let found: Value = serde_json::from_str(&cmd!("go", "mod", "download", "-json", module).read()?)?;
    found["Dir"].as_str().map(PathBuf::from).with_context(|| format!("go did not say where {module} is"))
}

/// Builds a package's tests as one program.
pub fn go_test(source: &Path, package: &str, program: &Path) -> Result<()> {
    go("test")?.args(["-c", "-vet=off", "-o"]).arg(program).arg(package).current_dir(source).quietly()
}

/// Go with one set of flags, so that each dependency is compiled once.
pub fn go(verb: &str) -> Result<Command> {
    host::require("go", "install Go 1.26 or later from https://go.dev/dl")?;
    let mut go = Command::new("go");
    go.arg(verb).args(GO_FLAGS).env("CGO_ENABLED", "0").env("GOTOOLCHAIN", "local");
    Ok(go)
}

/// A virtual environment with the linters and the upstream SDK. It has been moved, so use `python -m`.
pub fn python() -> Result<PathBuf> {
    cache::product("python", PYTHON_PACKAGES, |out| {
        cmd!("/usr/bin/python3", "-m", "venv", out).quietly()?;
        cmd!(out.join("bin/python"), "-m", "pip", "install", "--no-compile").args(PYTHON_PACKAGES).quietly()
    })
}
