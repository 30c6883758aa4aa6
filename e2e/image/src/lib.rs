//! Builds OCI images from directories, with GNU tar and curl.
//!
//! Layers are not compressed, which spares an emulated node the work, and never held in memory.

mod archive;
mod blob;
mod registry;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use crate::blob::Blob;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A clone shares the layers, so it is a cheap base for another image.
#[derive(Clone)]
pub struct Image {
    layers: Vec<Blob>,
    config: Value,
}

impl Image {
    /// An image with no layers, and the usual `PATH`.
    pub fn scratch() -> Self {
        Self { layers: Vec::new(), config: json!({"Env": [PATH]}) }
    }

    /// Puts a tar archive on top.
    pub fn layer(mut self, layer: Blob) -> Self {
        self.layers.push(layer);
        self
    }

    /// Sets a field of the image's config, such as `User`, `Entrypoint`, `Cmd`, `Volumes` or `StopSignal`.
    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config[field] = value.into();
        self
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        let mut variables = self.config["Env"].as_array().cloned().unwrap_or_default();
        variables.push(format!("{name}={value}").into());
        self.set("Env", variables)
    }

    /// The digests of the layers, lowest first.
    pub fn digests(&self) -> Vec<&str> {
        self.layers.iter().map(Blob::digest).collect()
    }

    /// The manifest, and the blobs that it names.
    fn seal(&self) -> Result<(Blob, Vec<Blob>)> {
        let config = Blob::json(&json!({
            "architecture": "amd64",
            "os": "linux",
            "config": self.config,
            "rootfs": {"type": "layers", "diff_ids": self.digests()},
        }))?;
        let manifest = Blob::json(&json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config.descriptor(CONFIG),
            "layers": self.layers.iter().map(|layer| layer.descriptor(LAYER)).collect::<Value>(),
        }))?;
        Ok((manifest, self.layers.iter().cloned().chain([config]).collect()))
    }
}

/// Returns the standard output.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
