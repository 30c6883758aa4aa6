//! What the lab needs from the machine that it runs on.

use std::arch::x86_64::_rdtsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use crate::cache;
use crate::process::{Run, cmd};

const PACKAGES: &str = "bc bison build-essential curl debian-archive-keyring e2fsprogs erofs-utils flex git \
    iproute2 libelf-dev libprotobuf-dev libseccomp-dev mmdebstrap nftables openssl pkg-config protobuf-compiler \
    python3-venv shellcheck xz-utils";

pub fn require_root() -> Result<()> {
    ensure!(geteuid().is_root(), "the lab makes namespaces and installs packages: run it as root");
    Ok(())
}

/// Fails with advice unless `program` is on the path.
pub fn require(program: &str, advice: &str) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    ensure!(env::split_paths(&path).any(|dir| dir.join(program).is_file()), "{program} is not on PATH: {advice}");
    Ok(())
}

/// Installs whichever of the lab's Debian packages are missing.
pub fn install_packages() -> Result<()> {
    require("apt-get", "the lab runs on Debian 12 or later")?;
    let _lock = cache::lock("apt")?;
    let known = cmd!("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n").read()?;
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_suffix(" installed")).collect();
    let missing: Vec<_> = PACKAGES.split_whitespace().filter(|package| !installed.contains(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("lab: installing {}", missing.join(" "));
    // An unrelated source may be unreachable. If Debian's is, the installation says so.
    if let Err(error) = cmd!("apt-get", "update").quietly() {
        eprintln!("lab: carrying on, though {error}");
    }
    cmd!("apt-get", "install", "--yes", "--no-install-recommends", "-oDPkg::Lock::Timeout=300")
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .quietly()
}

/// The Debian mirror in this machine's apt sources.
pub fn debian_mirror() -> Result<String> {
    let mirrors = cmd!("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").read()?;
    let mirror =
        mirrors.lines().next().context("apt knows no Debian mirror: check its sources, and run apt-get update")?;
    Ok(mirror.to_owned())
}

/// Whether a node can run on the processor and still have KVM inside. `/dev/kvm` alone proves nothing.
pub fn has_nested_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let nests = |module| {
        fs::read_to_string(format!("/sys/module/{module}/parameters/nested"))
            .is_ok_and(|value| matches!(value.trim(), "1" | "Y"))
    };
    cpuinfo.split_whitespace().any(|flag| flag == "svm" || flag == "vmx")
        && (nests("kvm_amd") || nests("kvm_intel"))
        && fs::File::open("/dev/kvm").is_ok()
}

/// The rate of the time-stamp counter. An emulated node shares the counter, but cannot calibrate it on a busy host.
pub fn tsc_khz() -> u64 {
    // Of many readings, the one that was interrupted least.
    let sample = || {
        let readings = (0..100).map(|_| {
            // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
            let (before, time, after) = unsafe { (_rdtsc(), Instant::now(), _rdtsc()) };
            (after.wrapping_sub(before), before, time)
        });
        readings.min().expect("there are readings")
    };
    let (_, first, start) = sample();
    thread::sleep(Duration::from_millis(100));
    let (_, last, end) = sample();
    (u128::from(last - first) * 1_000_000 / (end - start).as_nanos()) as u64
}
