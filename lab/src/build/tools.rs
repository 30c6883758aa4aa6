//! Upstream programs, from conda-forge, the Go module proxy and PyPI.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::process::{Run, cmd};
use crate::{cache, host};

const CONDA_PACKAGES: &[&str] =
    &["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16", "cni-plugins=1.3.0", "runc=1.4.1"];
const CONDA_PROGRAMS: &str = "bin/etcd bin/kube-apiserver bin/kube-controller-manager bin/kube-scheduler bin/kubectl \
    bin/kubelet bin/kube-proxy bin/runc lib/cni/bridge lib/cni/host-local lib/cni/loopback";

const CONTAINERD: &str = "v2.3.4";
const CRICTL: &str = "sigs.k8s.io/cri-tools/cmd/crictl@v1.34.0";
const GO_FLAGS: &[&str] = &[
    "-trimpath",
    "-gcflags=all=-dwarf=false",
    "-ldflags=-s -w",
    "-tags=no_btrfs,no_devmapper,no_zfs,no_aufs,no_tracing",
];

const PYTHON_PACKAGES: &[&str] = &["ruff==0.16.9", "mypy", "k8s-agent-sandbox==1.0.11"];

/// A directory with etcd, Kubernetes, runc and the CNI plugins.
pub fn kubernetes() -> Result<PathBuf> {
    cache::product("kubernetes", &[&CONDA_PACKAGES.join(" "), CONDA_PROGRAMS], |out| {
        host::require(
            "micromamba",
            "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html",
        )?;
        let prefix = out.join("prefix");
        cmd!("micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge", "--prefix", prefix)
            .args(CONDA_PACKAGES)
            .quietly()?;
        cmd!("mv", "--target-directory", out).args(CONDA_PROGRAMS.split_whitespace()).current_dir(&prefix).quietly()?;
        Ok(fs::remove_dir_all(prefix)?)
    })
}

/// A directory with containerd, its runc shim, ctr and crictl.
pub fn containerd() -> Result<PathBuf> {
    cache::product("containerd", &[CONTAINERD, CRICTL, &GO_FLAGS.join(" ")], |out| {
        host::require("go", "install Go 1.26 or later from https://go.dev/dl")?;
        let install = |packages: &[String]| {
            cmd!("go", "install").args(GO_FLAGS).args(packages).env("CGO_ENABLED", "0").env("GOBIN", out).quietly()
        };
        let programs = ["containerd", "containerd-shim-runc-v2", "ctr"];
        install(&programs.map(|name| format!("github.com/containerd/containerd/v2/cmd/{name}@{CONTAINERD}")))?;
        install(&[CRICTL.into()])
    })
}

/// A virtual environment with the linters and the upstream SDK. It has been moved, so use `python -m`.
pub fn python() -> Result<PathBuf> {
    cache::product("python", PYTHON_PACKAGES, |out| {
        cmd!("/usr/bin/python3", "-m", "venv", out).quietly()?;
        cmd!(out.join("bin/python"), "-m", "pip", "install", "--no-compile").args(PYTHON_PACKAGES).quietly()
    })
}
