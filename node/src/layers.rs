//! Image layers as EROFS files, built from the overlayfs snapshotter's directories.
//!
//! Each has a folder, named by its id, with the file and a link to the directory that it came from.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use tiffin_proto::Fd;
use tiffin_proto::node::Layer;

use crate::flights::Flights;

const IMAGE: &str = "layer.erofs";
const SOURCE: &str = "source";
const BUILDS_AT_ONCE: usize = 2;

pub struct Layers {
    directory: PathBuf,
    builds: Flights<PathBuf, ()>,
}

impl Layers {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), builds: Flights::new(BUILDS_AT_ONCE) }
    }

    pub async fn get(&self, source: &Path) -> Result<Layer> {
        let failed = || format!("cannot make an image layer of {}", source.display());
        let id = identify(source).with_context(failed)?;
        let folder = self.directory.join(&id);
        let image = folder.join(IMAGE);
        if !image.exists() {
            let (source, key) = (source.to_owned(), folder.clone());
            let job = async { tokio::task::spawn_blocking(move || build(&source, &folder)).await? };
            self.builds.join(key, job).await.with_context(failed)?;
        }
        Ok(Layer { id, file: Fd::new(File::open(image).with_context(failed)?) })
    }

    /// Removes the layers whose directories are gone. VMs keep those that they have open.
    pub fn collect(&self) -> Result<()> {
        for folder in fs::read_dir(&self.directory)? {
            let folder = folder?.path();
            let id = fs::read_link(folder.join(SOURCE)).ok().and_then(|source| identify(&source).ok());
            if !id.is_some_and(|id| folder.ends_with(id)) && !self.builds.is_running(&folder) {
                fs::remove_dir_all(folder)?;
            }
        }
        Ok(())
    }
}

/// A snapshot never changes, but a new one may take its path, and even its inode.
fn identify(source: &Path) -> Result<String> {
    let metadata = fs::metadata(source)?;
    ensure!(source.is_absolute() && metadata.is_dir(), "it is not the absolute path of a directory");
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    let digest = Sha256::new()
        .chain_update(metadata.ino().to_le_bytes())
        .chain_update(born.as_nanos().to_le_bytes())
        .chain_update(source.as_os_str().as_encoded_bytes());
    Ok(hex::encode(&digest.finalize()[..16]))
}

/// The image gets its name only once it is whole and on disk.
fn build(source: &Path, folder: &Path) -> Result<()> {
    // What an interrupted build left.
    let _ = fs::remove_dir_all(folder);
    fs::create_dir(folder)?;
    symlink(source, folder.join(SOURCE))?;
    let partial = tempfile::NamedTempFile::new_in(folder)?;
    let output = Command::new("mkfs.erofs").arg("--quiet").arg(partial.path()).arg(source).output();
    let output = output.context("cannot run mkfs.erofs, which the node needs from its erofs-utils package")?;
    ensure!(output.status.success(), "mkfs.erofs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    ensure!(folder.ends_with(identify(source)?), "the directory was replaced meanwhile");
    partial.as_file().sync_all()?;
    partial.persist(folder.join(IMAGE))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[tokio::test]
    async fn a_layer_is_built_once_and_goes_with_its_directory() {
        let [cache, source] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(source.path().join("file"), "some content").unwrap();
        let layers = Layers::new(cache.path());
        let open = async || layers.get(source.path()).await.unwrap().file.into_inner::<File>().unwrap();

        let (mut first, second) = tokio::join!(open(), open());
        layers.collect().unwrap();
        let inode = |file: &File| file.metadata().unwrap().ino();
        assert_eq!([inode(&second), inode(&open().await)], [inode(&first); 2]);
        assert!(first.write_all(b"x").is_err());

        source.close().unwrap();
        layers.collect().unwrap();
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
        let mut bytes = Vec::new();
        first.read_to_end(&mut bytes).unwrap();
        assert!(bytes.windows(12).any(|window| window == b"some content"));
    }

    #[tokio::test]
    async fn e8_only_an_absolute_directory_is_taken() {
        let cache = tempfile::tempdir().unwrap();
        for path in ["src", "--help", "/dev/null"] {
            let error = Layers::new(cache.path()).get(Path::new(path)).await.unwrap_err();
            assert!(error.to_string().contains(path), "{error}");
        }
    }
}
