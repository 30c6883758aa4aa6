//! A node's virtual machine, and the settings that it unpacks at boot.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::State;
use super::credentials::{self, NETWORK, TIFFIN_NODE};
use super::plan::Node;
use crate::build::debian;
use crate::process::{Run, cmd};
use crate::{cache, host, product};

/// The user whose token opens a node's remote shell.
pub const SHELL_USER: &str = "shell";

const OVERLAY_PLUGIN: &str = "opt/cni/bin/lab-overlay";
const FILES: &[(&str, &str)] = &[
    ("etc/cni/net.d/lab.conflist", include_str!("../../node/bridge.conflist")),
    ("etc/cni/ptp.d/lab.conflist", include_str!("../../node/ptp.conflist")),
    // The lab's registry stands in for every other.
    ("etc/containerd/certs.d/_default/hosts.toml", "server = 'http://@REGISTRY@'\n"),
    ("etc/containerd/config.toml", include_str!("../../node/containerd.toml")),
    ("etc/crictl.yaml", "runtime-endpoint: unix:///run/tiffin/cri.sock\ntimeout: 120\n"),
    ("etc/hostname", "@NAME@\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n@NODE_V4@ @NAME@\n"),
    ("etc/lab/kubelet.yaml", include_str!("../../node/kubelet.yaml")),
    ("etc/lab/setup.sh", include_str!("../../node/setup.sh")),
    ("etc/resolv.conf", ""),
    ("etc/systemd/system/containerd.service", include_str!("../../node/containerd.service")),
    ("etc/systemd/system/kube-proxy.service", include_str!("../../node/kube-proxy.service")),
    ("etc/systemd/system/kubelet.service", include_str!("../../node/kubelet.service")),
    ("etc/systemd/system/lab.target", include_str!("../../node/lab.target")),
    ("etc/systemd/system/network-policies.service", include_str!("../../node/network-policies.service")),
    ("etc/systemd/system/tiffin-cri.service", include_str!("../../node/tiffin-cri.service")),
    ("etc/systemd/system/tiffin-lab.service", include_str!("../../node/tiffin-lab.service")),
    ("etc/systemd/system/tiffin-node.service", include_str!("../../node/tiffin-node.service")),
    (OVERLAY_PLUGIN, "#!/bin/sh\nexec /usr/local/bin/tiffin-lab overlay\n"),
];

const BOOT: &str = "root=/dev/vda rw init=/usr/sbin/lab-init console=ttyS0 loglevel=5 panic=-1 net.ifnames=0 \
    fsck.mode=skip transparent_hugepage=madvise systemd.unit=lab.target systemd.mask=timers.target \
    systemd.mask=systemd-udevd.service systemd.mask=systemd-udev-trigger.service \
    systemd.mask=systemd-udevd-kernel.socket systemd.mask=systemd-udevd-control.socket";
/// Savings that every runtime on the node shares.
const THRIFT: &str = "mitigations=off init_on_alloc=0 audit=0 apparmor=0 nowatchdog cryptomgr.notests";

/// An emulated `rep movsb` moves a byte at a time, so the node must not think it fast; and a fifth level of
/// page tables would lengthen every emulated walk.
const EMULATED_CPU: &str = "max,erms=off,fsrm=off,la57=off";

/// Whenever a CPU restores its floating-point state, QEMU rewrites a word of the first CPU's without a lock. That word
/// also holds nested paging and the global interrupt flag, so a guest on the first CPU soon crashes the node. An
/// emulated node therefore has three CPUs, and runs nothing on the first.
const SPARE_FIRST_CPU: &str = "isolcpus=0 irqaffinity=1-2";

/// Writes the archive that becomes the node's second disk.
fn pack_settings(state: &State, node: Node) -> Result<PathBuf> {
    let tree = state.scratch().join(node.name());
    for (path, template) in FILES {
        cache::write(tree.join(path), node.fill(template))?;
    }
    fs::set_permissions(tree.join(OVERLAY_PLUGIN), fs::Permissions::from_mode(0o755))?;

    let (credentials, etc) = (state.credentials(), tree.join("etc/lab"));
    let kubelet = credentials::kubelet(node);
    for (file, user) in [("kubelet", &*kubelet), ("tiffin-node", TIFFIN_NODE), ("network", NETWORK)] {
        fs::write(etc.join(format!("{file}.kubeconfig")), credentials.kubeconfig(user, Path::new("/etc/lab/ca.crt"))?)?;
    }
    fs::write(etc.join("token"), credentials.token(SHELL_USER)?)?;
    cache::write(etc.join("network/token"), credentials.token(NETWORK)?)?;
    fs::copy(credentials.file("ca.crt"), etc.join("ca.crt"))?;
    for kind in ["crt", "key"] {
        fs::copy(credentials.file(&format!("{}.{kind}", node.name())), etc.join(format!("node.{kind}")))?;
    }
    fs::create_dir_all(tree.join("usr/local/bin"))?;
    fs::copy("/proc/self/exe", tree.join("usr/local/bin/tiffin-lab"))?;
    // Before tiffin is installed, containerd asks the shim for its features, and the kubelet needs the proxy.
    let early = [product::SHIM, product::PROXY];
    cmd!("install", "-Dt", tree.join("opt/lab/bin")).args(early).current_dir(product::binaries()).quietly()?;

    let archive = tree.with_extension("tar");
    cmd!("tar", "--create", "--file", archive, "--directory", tree, "etc", "opt", "usr").quietly()?;
    Ok(archive)
}

/// The QEMU of the node's own Debian release, whatever the host's. Debian 12's can crash while a node boots.
fn qemu(system: &Path) -> Command {
    let mut qemu = debian::program(system, "qemu-system-x86_64");
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(system.join(firmware));
    }
    qemu.env("QEMU_MODULE_DIR", system.join(debian::LIBRARIES).join("qemu"));
    qemu
}

/// QEMU, with its console on standard output. Its tap and its control socket have the node's name.
pub fn command(state: &State, node: Node, memory_gib: u32) -> Result<Command> {
    let drive = |file: &Path, mode| {
        format!("file={},format=raw,if=virtio,{mode}", file.display().to_string().replace(',', ",,"))
    };
    let mut qemu = qemu(&state.system());
    let mut cmdline = format!("{BOOT} {THRIFT}");
    if host::has_nested_kvm() {
        qemu.args(["-accel", "kvm", "-cpu", "host", "-smp", "2"]);
    } else {
        qemu.args(["-accel", "tcg,thread=multi", "-cpu", EMULATED_CPU, "-smp", "3"]);
        cmdline += &format!(" {SPARE_FIRST_CPU} no_timer_check tsc=reliable tsc_early_khz={}", host::tsc_khz());
    }
    qemu.args(["-machine", "q35,sata=off,smbus=off", "-m", &format!("{memory_gib}G")])
        .args(["-name", &format!("{0},process=qemu-{0}", node.name())])
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-qmp", &format!("unix:{},abstract=on,server=on,wait=off", node.name())])
        .args(["-kernel", "vmlinuz", "-initrd", "initrd.img", "-append", &cmdline])
        // Writes go to a file in TMPDIR that has no name, and so cannot be left behind.
        .args(["-drive", &drive(Path::new("disk"), "snapshot=on,discard=unmap")])
        .args(["-drive", &drive(&pack_settings(state, node)?, "readonly=on")])
        .args(["-netdev", &format!("tap,id=lab,ifname={},script=no,downscript=no", node.name())])
        .args(["-device", &format!("virtio-net-pci,netdev=lab,romfile=,mac={}", node.mac())])
        .args(["-device", "virtio-rng-pci"])
        .env("TMPDIR", cache::root())
        .current_dir(state.node_files());
    Ok(qemu)
}
