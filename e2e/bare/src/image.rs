//! The layers of an image that containerd already has.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tiffin_proto::channel::Channel;
use tiffin_proto::monitor::Layer;
use tiffin_proto::node::{self, Request};

pub const BUSYBOX: &str = "lab.test/busybox:latest";
pub const PYTHON: &str = "lab.test/python:latest";

/// The top layer comes first.
pub async fn layers(image: &str) -> Result<Vec<Layer>> {
    let details = json(Command::new("crictl").args(["inspecti", image]))?;
    let chain = details["info"]["chainID"].as_str().with_context(|| format!("{image} has no chain id"))?;
    let view = format!("tiffin-bare-{}", std::process::id());
    let snapshots = || {
        let mut command = Command::new("ctr");
        command.args(["-n", "k8s.io", "snapshots"]);
        command
    };
    let mounts = json(snapshots().args(["view", "--mounts", &view, chain]))?;
    snapshots().args(["rm", &view]).output()?;

    // One layer is a bind mount, and several are an overlay.
    let mount = &mounts[0];
    let mut options = mount["Options"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let lower = options.find_map(|option| option.strip_prefix("lowerdir=")).or(mount["Source"].as_str());
    let directories = lower.context("the snapshot has no mount")?.split(':').map(PathBuf::from).collect();
    Ok(Channel::connect(Path::new(node::SOCKET))?.call(&Request::Layers(directories)).await?)
}

fn json(command: &mut Command) -> Result<Value> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}
