//! Pushes to a registry that speaks plain HTTP and asks for no password.

use std::process::Command;

use anyhow::Result;

use crate::{Blob, Image, MANIFEST, run};

impl Image {
    /// `registry` is a host with its port, and `name` is `repository` or `repository:tag`.
    /// Returns the manifest's digest.
    pub fn push(&self, registry: &str, name: &str) -> Result<String> {
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
        let repository = format!("{registry}/v2/{repository}");
        let (manifest, blobs) = self.seal()?;
        for blob in blobs {
            if run(curl().arg("--head").arg(format!("{repository}/blobs/{}", blob.digest()))).is_err() {
                let uploads = format!("{repository}/blobs/uploads/");
                let upload = run(curl().args(["--request", "POST", "--write-out", "%header{location}", &uploads]))?;
                let upload = if upload.starts_with('/') { format!("{registry}{upload}") } else { upload };
                let separator = if upload.contains('?') { '&' } else { '?' };
                put(&blob, "application/octet-stream", &format!("{upload}{separator}digest={}", blob.digest()))?;
            }
        }
        put(&manifest, MANIFEST, &format!("{repository}/manifests/{tag}"))?;
        Ok(manifest.digest().into())
    }
}

fn put(blob: &Blob, media_type: &str, url: &str) -> Result<()> {
    let header = format!("Content-Type: {media_type}");
    run(curl().args(["--header", &header, url, "--upload-file"]).arg(blob.path())).map(drop)
}

fn curl() -> Command {
    let mut command = Command::new("curl");
    command.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--output", "/dev/null"]);
    command
}
