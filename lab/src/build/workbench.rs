//! Large images for the tests of real workloads. Each is the Python image and one more layer.
//!
//! Nodes hash, unpack and convert every byte on an emulated processor, so what no test runs is left out.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tiffin_image::{Blob, Image};

use super::{debian, images};
use crate::cache;
use crate::process::{Run, cmd};

struct Workbench {
    name: &'static str,
    packages: &'static str,
    /// Patterns for file names.
    left_out: &'static str,
}

const WORKBENCHES: [Workbench; 3] = [
    Workbench {
        name: "toolchain",
        packages: "python3-pip,gcc,libc6-dev,bindfs,fuse3",
        left_out: "lto1 *lto-dump* lib*san.* *gprofng* libc.a libm-*.a libmvec.a",
    },
    Workbench {
        name: "podman",
        packages: "podman,crun,netavark,nftables",
        left_out: "podman-testing quadlet rootlessport netavark-dhcp-proxy-client *.a",
    },
    Workbench {
        name: "chromium",
        packages: "chromium-headless-shell,fonts-dejavu-core",
        left_out: "libLLVM* libgallium* libz3* libVkLayer*",
    },
];

/// Builds the images that these tests name. A test cannot, since the lab's network has no route out.
pub fn build_for(tests: &[String]) -> Result<()> {
    let is_named = |name| tests.iter().any(|test| test.starts_with("workloads::") && test.contains(name));
    WORKBENCHES.iter().filter(|bench| is_named(bench.name)).try_for_each(|bench| archive(bench.name).map(drop))
}

/// The OCI archive of a workbench, or of an image that every node has.
pub fn archive(name: &str) -> Result<PathBuf> {
    let standard = images::archives(&debian::node()?)?;
    let dir = match WORKBENCHES.iter().find(|bench| bench.name == name) {
        Some(bench) => bench.build(&standard.join("python.tar"))?,
        None => standard,
    };
    let archive = dir.join(format!("{name}.tar"));
    archive.is_file().then_some(archive).with_context(|| format!("the lab has no image {name:?}; see docs/lab.md"))
}

impl Workbench {
    fn build(&self, base: &Path) -> Result<PathBuf> {
        let (tree, python) = (debian::essential(self.name, self.packages)?, debian::python()?);
        let inputs = [include_str!("workbench.rs"), &format!("{tree:?} {base:?}")];
        cache::product(&format!("image-{}", self.name), &inputs, |out| {
            let paths = cmd!("find", ".", "-print0").current_dir(&tree).read()?;
            let is_new = |path: &&str| python.join(path).symlink_metadata().is_err();
            let list = out.join("list");
            fs::write(&list, Vec::from_iter(paths.split_terminator('\0').filter(is_new)).join("\0"))?;
            let excluded = self.left_out.split(' ').map(|pattern| format!("--exclude={pattern}"));
            let listed = ["--no-recursion".into(), "--null".into(), format!("--files-from={}", list.display())];
            images::save(Image::load(base)?.layer(Blob::tar(&tree, excluded.chain(listed))?), self.name, out)?;
            Ok(fs::remove_file(list)?)
        })
    }
}
