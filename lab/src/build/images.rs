//! The container images that every node has, as OCI archives. No registry is needed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tiffin_image::{Blob, Image};

use super::debian;
use crate::cache;
use crate::process::{Run, cmd};

/// These make the Python image's second layer.
const PYTHON_LIBRARIES: [&str; 2] = ["./usr/lib/python3", "./usr/lib/python3.13"];

/// A directory of archives. busybox and the pause program come from the node's own `system`.
pub fn archives(system: &Path) -> Result<PathBuf> {
    let python = debian::python()?;
    cache::product(
        "images",
        &[include_str!("images.rs"), &system.to_string_lossy(), &python.to_string_lossy()],
        |out| {
            let pause = Image::scratch().layer(Blob::tar(&system.join("usr/bin"), ["catatonit"])?);
            save(pause.set("Cmd", ["/catatonit", "-P"]), "pause", out)?;

            let tree = out.join("tree");
            busybox_tree(&system.join("usr/bin/busybox"), &tree)?;
            save(Image::scratch().layer(Blob::directory(&tree)?).set("Cmd", ["sh"]), "busybox", out)?;
            fs::remove_dir_all(tree)?;

            let excluded = PYTHON_LIBRARIES.into_iter().chain(["./dev/*", "./etc/hostname", "./etc/resolv.conf"]);
            let base = Blob::tar(&python, excluded.map(|path| format!("--exclude={path}")).chain([".".into()]))?;
            let libraries = Blob::tar(&python, PYTHON_LIBRARIES)?;
            save(Image::scratch().layer(base).layer(libraries).set("Cmd", ["python3"]), "python", out)
        },
    )
}

/// Writes `lab.test/<name>` to `<name>.tar`.
pub fn save(image: Image, name: &str, dir: &Path) -> Result<()> {
    image.save(&format!("lab.test/{name}:latest"), &dir.join(format!("{name}.tar")))
}

fn busybox_tree(busybox: &Path, tree: &Path) -> Result<()> {
    for dir in ["bin", "dev", "etc", "home", "proc", "root", "sys", "tmp", "usr", "var"] {
        fs::create_dir_all(tree.join(dir))?;
    }
    fs::set_permissions(tree.join("tmp"), fs::Permissions::from_mode(0o1777))?;
    fs::write(
        tree.join("etc/passwd"),
        "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n",
    )?;
    fs::write(tree.join("etc/group"), "root:x:0:\nnogroup:x:65534:\n")?;
    fs::copy(busybox, tree.join("bin/busybox"))?;
    symlink("../bin", tree.join("usr/bin"))?;
    for applet in cmd!(busybox, "--list").read()?.lines().filter(|&applet| applet != "busybox") {
        symlink("busybox", tree.join("bin").join(applet))?;
    }
    Ok(())
}
