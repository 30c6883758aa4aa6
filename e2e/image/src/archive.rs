//! Images as OCI archives, which `ctr images import` takes.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Blob, Image, MANIFEST, run};

impl Image {
    /// `name` is the whole reference, such as `lab.test/busybox:latest`.
    pub fn save(&self, name: &str, archive: &Path) -> Result<()> {
        let (manifest, blobs) = self.seal()?;
        let layout = tempfile::tempdir()?;
        let layout = layout.path();
        fs::create_dir_all(layout.join("blobs/sha256"))?;
        for blob in blobs.iter().chain([&manifest]) {
            let link = place(layout, blob.digest());
            if !link.exists() {
                symlink(blob.path(), link)?;
            }
        }
        let mut manifest = manifest.descriptor(MANIFEST);
        manifest["annotations"] = json!({"io.containerd.image.name": name});
        fs::write(layout.join("index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())?;
        fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        run(tar(archive, layout).args(["--create", "--dereference", "oci-layout", "index.json", "blobs"])).map(drop)
    }

    /// Reads what `save` wrote.
    pub fn load(archive: &Path) -> Result<Self> {
        let layout = tempfile::tempdir()?;
        let layout = layout.path();
        run(tar(archive, layout).arg("--extract"))?;
        let open = |descriptor: &Value| -> Result<File> {
            Ok(File::open(place(layout, descriptor["digest"].as_str().context("a blob has no digest")?))?)
        };
        let parse = |file: File| serde_json::from_reader::<_, Value>(file);
        let index = parse(File::open(layout.join("index.json"))?)?;
        let manifest = parse(open(&index["manifests"][0])?)?;
        let layers = manifest["layers"].as_array().context("the manifest has no layers")?;
        Ok(Self {
            layers: layers.iter().map(|layer| Blob::read(open(layer)?)).collect::<Result<_>>()?,
            config: parse(open(&manifest["config"])?)?["config"].take(),
        })
    }
}

fn place(layout: &Path, digest: &str) -> PathBuf {
    layout.join("blobs").join(digest.replace(':', "/"))
}

fn tar(archive: &Path, layout: &Path) -> Command {
    let mut command = Command::new("tar");
    command.arg("--force-local").arg("--file").arg(archive).arg("--directory").arg(layout);
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_back_from_its_archive_unchanged() -> Result<()> {
        let (tree, archive) = (tempfile::tempdir()?, tempfile::NamedTempFile::new()?);
        fs::write(tree.path().join("file"), "contents")?;
        let image = Image::scratch().layer(Blob::directory(tree.path())?).layer(Blob::directory(tree.path())?);
        assert_eq!(image.digests()[0], image.digests()[1]);
        let image = image.set("User", "1000").env("A", "b");
        image.save("lab.test/image:latest", archive.path())?;
        assert_eq!(Image::load(archive.path())?.seal()?.0.digest(), image.seal()?.0.digest());
        Ok(())
    }
}
