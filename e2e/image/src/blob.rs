//! The pieces of an image.

use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};

use crate::run;

/// Bytes in a temporary file, which lasts as long as the blob or a clone of it.
#[derive(Clone)]
pub struct Blob {
    file: Arc<TempPath>,
    digest: String,
    size: u64,
}

impl Blob {
    /// A layer with all that is in a directory: owners, modes, times, hard links and extended attributes too.
    pub fn directory(dir: &Path) -> Result<Self> {
        Self::tar(dir, ["."])
    }

    /// A layer with some of a directory. The selection is tar's: paths, and options such as `--exclude`.
    pub fn tar(dir: &Path, selection: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Self> {
        let file = NamedTempFile::new()?;
        run(Command::new("tar")
            .args(["--create", "--numeric-owner", "--sort=name", "--xattrs", "--xattrs-exclude=security.selinux"])
            // With these, one directory would make a different layer each time.
            .arg("--pax-option=delete=atime,delete=ctime")
            .arg("--file")
            .arg(file.path())
            .arg("--directory")
            .arg(dir)
            .args(selection))?;
        Self::hash(file)
    }

    pub fn read(mut bytes: impl Read) -> Result<Self> {
        let mut file = NamedTempFile::new()?;
        io::copy(&mut bytes, file.as_file_mut())?;
        Self::hash(file)
    }

    pub(crate) fn json(value: &Value) -> Result<Self> {
        Self::read(value.to_string().as_bytes())
    }

    fn hash(mut file: NamedTempFile) -> Result<Self> {
        let mut hasher = Sha256::new();
        file.rewind()?;
        let size = io::copy(&mut file, &mut hasher)?;
        Ok(Self { file: Arc::new(file.into_temp_path()), digest: format!("sha256:{:x}", hasher.finalize()), size })
    }

    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file
    }

    pub(crate) fn descriptor(&self, media_type: &str) -> Value {
        json!({"mediaType": media_type, "digest": self.digest, "size": self.size})
    }
}
