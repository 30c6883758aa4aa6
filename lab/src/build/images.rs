//! The container images that every node has, as OCI archives. No registry is needed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::debian;
use crate::cache;
use crate::process::{Run, cmd};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// These make the Python image's second layer.
const PYTHON_LIBRARIES: [&str; 2] = ["./usr/lib/python3", "./usr/lib/python3.13"];

/// A directory of archives. busybox and the pause program come from the node's own `system`.
pub fn archives(system: &Path) -> Result<PathBuf> {
    let python = debian::python()?;
    cache::product(
        "images",
        &[include_str!("images.rs"), &system.to_string_lossy(), &python.to_string_lossy()],
        |out| {
            let mut image = Image::new(out, "pause")?;
            image.add_layer(tar(&system.join("usr/bin")).arg("catatonit"))?;
            image.finish(&["/catatonit", "-P"])?;

            let tree = out.join("tree");
            busybox_tree(&system.join("usr/bin/busybox"), &tree)?;
            let mut image = Image::new(out, "busybox")?;
            image.add_layer(tar(&tree).arg("."))?;
            image.finish(&["sh"])?;
            fs::remove_dir_all(tree)?;

            let mut image = Image::new(out, "python")?;
            let excluded = PYTHON_LIBRARIES.into_iter().chain(["./dev/*", "./etc/hostname", "./etc/resolv.conf"]);
            image.add_layer(tar(&python).args(excluded.map(|path| format!("--exclude={path}"))).arg("."))?;
            image.add_layer(tar(&python).args(PYTHON_LIBRARIES))?;
            image.finish(&["python3"])
        },
    )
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

fn tar(dir: &Path) -> Command {
    let mut command = Command::new("tar");
    command.args(["--create", "--numeric-owner", "--sort=name", "--directory"]).arg(dir);
    command
}

/// An OCI layout under construction.
struct Image {
    name: &'static str,
    layout: PathBuf,
    layers: Vec<Value>,
}

impl Image {
    fn new(out: &Path, name: &'static str) -> Result<Self> {
        let layout = out.join(name);
        cache::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        Ok(Self { name, layout, layers: Vec::new() })
    }

    fn add_layer(&mut self, tar: &mut Command) -> Result<()> {
        let file = self.layout.join("layer");
        tar.arg("--file").arg(&file).quietly()?;
        self.layers.push(self.add_blob("application/vnd.oci.image.layer.v1.tar", cache::read(&file)?)?);
        Ok(fs::remove_file(file)?)
    }

    /// Returns the blob's descriptor.
    fn add_blob(&self, media_type: &str, bytes: Vec<u8>) -> Result<Value> {
        let digest = cache::sha256(&bytes);
        cache::write(self.layout.join("blobs/sha256").join(&digest), &bytes)?;
        Ok(json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len()}))
    }

    /// Replaces the layout with its archive.
    fn finish(self, command: &[&str]) -> Result<()> {
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| &layer["digest"]).collect();
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": [PATH], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let config = self.add_blob("application/vnd.oci.image.config.v1+json", config.to_string().into())?;
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": self.layers});
        let mut manifest = self.add_blob(MANIFEST, manifest.to_string().into())?;
        manifest["annotations"] = json!({"io.containerd.image.name": format!("lab.test/{}:latest", self.name)});
        cache::write(self.layout.join("index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())?;
        let archive = self.layout.with_extension("tar");
        tar(&self.layout).arg("--file").arg(archive).args(["oci-layout", "index.json", "blobs"]).quietly()?;
        Ok(fs::remove_dir_all(self.layout)?)
    }
}
