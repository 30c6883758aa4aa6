//! The kernel and the initrd of tiffin's guests.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::debian;
use crate::cache;
use crate::process::{Run, cmd};

const SOURCE: &str = "linux-source-6.12";

/// The guest's `vmlinux`: the one that `TIFFIN_KERNEL` names, or one built from `guest/kernel.config`.
pub fn kernel() -> Result<PathBuf> {
    if let Some(kernel) = cache::env_path("TIFFIN_KERNEL") {
        ensure!(kernel.is_file(), "TIFFIN_KERNEL names {}, which is not a file", kernel.display());
        return Ok(kernel);
    }
    let requested = cache::read_text(cache::checkout().join("guest/kernel.config"))?;
    let dir = cache::product("kernel", &[SOURCE, &requested], |out| {
        let tree = source_tree()?;
        let config = out.join("kernel.config");
        fs::write(&config, &requested)?;
        cmd!("make", format!("KCONFIG_ALLCONFIG={}", config.display()), "allnoconfig").current_dir(&tree).quietly()?;
        let lost = lost_options(&requested, &cache::read_text(tree.join(".config"))?);
        ensure!(lost.is_empty(), "these lines of guest/kernel.config did not take effect: {}", lost.join(", "));
        cmd!("make", format!("-j{}", thread::available_parallelism()?), "vmlinux").current_dir(&tree).quietly()?;
        fs::copy(tree.join("vmlinux"), out.join("vmlinux"))?;
        Ok(())
    })?;
    Ok(dir.join("vmlinux"))
}

/// The tree is kept with its objects, so that a change of configuration rebuilds little.
fn source_tree() -> Result<PathBuf> {
    let build = cache::root().join("kernel-build");
    let tree = build.join(SOURCE);
    if !tree.exists() {
        let download = build.join("download");
        cache::empty_dir(&download)?;
        debian::extract(SOURCE, &download)?;
        cmd!("tar", "-xf", format!("usr/src/{SOURCE}.tar.xz")).current_dir(&download).quietly()?;
        fs::rename(download.join(SOURCE), &tree)?;
        fs::remove_dir_all(download)?;
    }
    Ok(tree)
}

/// Kconfig silently drops an option whose dependencies are unmet, and silently sets one that another selects.
fn lost_options(requested: &str, actual: &str) -> Vec<String> {
    let set: HashSet<_> = actual.lines().filter(|line| line.starts_with("CONFIG_")).collect();
    let held = |line: &str| match line.strip_suffix("=n").or(line.strip_suffix(" is not set")) {
        Some(name) => !set.contains(format!("{}=y", name.trim_start_matches("# ")).as_str()),
        None => !line.starts_with("CONFIG_") || set.contains(line),
    };
    requested.lines().map(str::trim).filter(|line| !held(line)).map(String::from).collect()
}

/// A newc archive with the agent as `/init`, and the console that the kernel opens for it.
pub fn initrd(agent: &Path) -> Result<Vec<u8>> {
    let agent = stripped(agent)?;
    let entries: [(_, _, _, &[u8]); 4] = [
        ("dev", libc::S_IFDIR | 0o755, (0, 0), b""),
        ("dev/console", libc::S_IFCHR | 0o600, (5, 1), b""),
        ("init", libc::S_IFREG | 0o755, (0, 0), &agent),
        ("TRAILER!!!", 0, (0, 0), b""),
    ];
    let mut archive = Vec::new();
    for (inode, (name, mode, (major, minor), data)) in (1..).zip(entries) {
        let (owner, links, time, device, checksum) = (0, 1, 0, 0, 0);
        let file = [inode, mode as usize, owner, owner, links, time, data.len(), device, device];
        archive.extend(b"070701");
        for field in file.into_iter().chain([major, minor, name.len() + 1, checksum]) {
            archive.extend(format!("{field:08x}").bytes());
        }
        for part in [format!("{name}\0").as_bytes(), data] {
            archive.extend(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    }
    Ok(archive)
}

/// Every byte of the initrd is copied into every template.
fn stripped(program: &Path) -> Result<Vec<u8>> {
    let _lock = cache::lock("strip")?;
    let copy = cache::root().join("stripped");
    cmd!("strip", "-o", copy, program).quietly()?;
    cache::read(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_kconfig_overruled_are_named() {
        let requested =
            "# A remark\nCONFIG_A=y\nCONFIG_B=y\nCONFIG_C=8\nCONFIG_D=n\n# CONFIG_E is not set\nCONFIG_F=n\n";
        let actual = "CONFIG_A=y\n# CONFIG_B is not set\nCONFIG_C=4\nCONFIG_D=y\nCONFIG_E=y\n";
        assert_eq!(
            lost_options(requested, actual),
            ["CONFIG_B=y", "CONFIG_C=8", "CONFIG_D=n", "# CONFIG_E is not set"]
        );
    }
}
