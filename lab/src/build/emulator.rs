//! The QEMU that runs the nodes: Debian's source with one fix, and only the devices that a node has.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::debian;
use crate::cache;
use crate::process::{Run, cmd};

const PROGRAM: &str = "qemu-system-x86_64";
const BUILD_TOOLS: &[&str] = &["meson==1.5.0", "pycotap==1.3.1"];
const OPTIONS: &str = "--target-list=x86_64-softmmu --without-default-features --without-default-devices \
    --with-devices-x86_64=lab --enable-tcg --enable-kvm --disable-fdt --disable-download --disable-debug-info \
    --disable-qom-cast-debug --disable-install-blobs --disable-werror";
const DEVICES: &str =
    "CONFIG_Q35=y\nCONFIG_VIRTIO_PCI=y\nCONFIG_VIRTIO_BLK=y\nCONFIG_VIRTIO_NET=y\nCONFIG_VIRTIO_RNG=y\n";

/// QEMU's emulation of AMD-V leaves an interrupt pending after it has injected it into a nested guest. Now and then it
/// delivers that again, even with interrupts off, and the guest hangs or triple-faults under any monitor.
const FAULTY_FILE: &str = "target/i386/tcg/system/svm_helper.c";
const INJECTION: &str = "do_interrupt_x86_hardirq(env, vector, 1);";
const FORGET_IT: &str = "cs->exception_index = -1;";

pub fn qemu() -> Result<PathBuf> {
    let directory = cache::product("qemu", &[debian::SUITE, OPTIONS, DEVICES, FORGET_IT], |out| {
        let tree = out.join("tree");
        debian::upstream_source("qemu", &tree)?;
        fix(&tree.join(FAULTY_FILE))?;
        cache::write(tree.join("configs/devices/x86_64-softmmu/lab.mak"), DEVICES)?;
        // Debian's archive lacks the firmware that these refer to. The node's own tree has it.
        ["pc-bios", "tests"].iter().try_for_each(|part| cache::write(tree.join(part).join("meson.build"), ""))?;

        let python = tree.join("tools/bin/python");
        cmd!("/usr/bin/python3", "-m", "venv", tree.join("tools")).quietly()?;
        cmd!(python, "-m", "pip", "install").args(BUILD_TOOLS).quietly()?;
        cmd!(tree.join("configure"))
            .args(OPTIONS.split_whitespace())
            .env("PYTHON", python)
            .current_dir(&tree)
            .quietly()?;
        cmd!("ninja", "-C", tree.join("build"), PROGRAM).quietly()?;
        fs::rename(tree.join("build").join(PROGRAM), out.join(PROGRAM))?;
        Ok(fs::remove_dir_all(tree)?)
    })?;
    Ok(directory.join(PROGRAM))
}

fn fix(file: &Path) -> Result<()> {
    let source = cache::read_text(file)?;
    ensure!(source.contains(INJECTION), "QEMU's {FAULTY_FILE} has changed, so its fix has to be checked");
    cache::write(file, source.replace(INJECTION, &format!("{INJECTION} {FORGET_IT}")))
}
