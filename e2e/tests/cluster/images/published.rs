//! Images that a test puts into the lab's registry.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tiffin_e2e::{IDLE, Namespace, Spec, node, run};
use tiffin_image::{Blob, Image};

/// One of the images that `hack/lab image` knows.
pub fn lab_image(name: &str) -> Result<Image> {
    Image::load(Path::new(&output(Command::new(env::var("TIFFIN_LAB")?).args(["image", name]))?))
}

/// A layer with what a shell script puts into an empty directory.
pub fn layer(script: &str) -> Result<Blob> {
    let tree = tempfile::tempdir()?;
    output(Command::new("sh").args(["-ec", &format!("chmod 755 .; {script}")]).current_dir(&tree))?;
    Blob::directory(tree.path())
}

pub fn output(command: &mut Command) -> Result<String> {
    run(command, "")?.success().with_context(|| format!("{command:?}"))
}

pub fn registry() -> Result<String> {
    env::var("TIFFIN_LAB_REGISTRY").context("TIFFIN_LAB_REGISTRY is not set")
}

/// It is removed from the node when dropped.
pub struct Published {
    pub reference: String,
}

impl Published {
    pub fn new(namespace: &Namespace, tag: &str, image: &Image) -> Result<Self> {
        let name = format!("{}:{tag}", namespace.name());
        image.push(&registry()?, &name)?;
        Ok(Self { reference: format!("registry.lab.test/{name}") })
    }

    pub fn container(&self, name: &str, script: &str) -> Value {
        json!({"name": name, "image": self.reference, "command": ["sh", "-ec", script]})
    }

    pub fn pod(&self, name: &str, script: &str) -> Spec {
        Spec::idle(name).with("containers", [self.container("main", script)])
    }

    pub fn idle(&self, name: &str) -> Spec {
        self.pod(name, IDLE)
    }

    pub fn pull(&self) -> Result<()> {
        node::sh(&format!("crictl pull {}", self.reference)).map(drop)
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = node::sh(&format!("crictl --timeout 5m rmi {}", self.reference));
    }
}
