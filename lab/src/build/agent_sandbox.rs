//! Upstream's agent-sandbox, unmodified.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tiffin_image::{Blob, Image};

use super::{images, tools};
use crate::cache;
use crate::process::{Run, cmd};

pub const CONTROLLER: &str = "agent-sandbox-controller";
const MODULE: &str = "sigs.k8s.io/agent-sandbox@v1.0.13";
const SOURCE_VARIABLE: &str = "TIFFIN_AGENT_SANDBOX";

const PROGRAMS: [(&str, &str); 3] = [
    (CONTROLLER, "./cmd/agent-sandbox-controller"),
    ("sandbox-router", "./sandbox-router/cmd"),
    ("sandboxd", "./packages/sandboxd/cmd/sandboxd"),
];

/// A directory with its programs, its end-to-end tests, and its manifests in `k8s`. Not every module proxy has it.
pub fn release() -> Option<PathBuf> {
    let checkout = cache::env_path(SOURCE_VARIABLE);
    let origin = checkout.as_ref().map_or(MODULE.into(), |path| path.to_string_lossy());
    let built = cache::product("agent-sandbox", &[&origin, &format!("{PROGRAMS:?}")], |out| {
        let source = checkout.clone().map_or_else(|| tools::go_source(MODULE), Ok)?;
        for (name, package) in PROGRAMS {
            tools::go("build")?.arg("-o").arg(out.join(name)).arg(package).current_dir(&source).quietly()?;
        }
        tools::go_test(&source, "./test/e2e/extensions", &out.join("agent-sandbox-e2e"))?;
        cmd!("cp", "--recursive", "--no-preserve=mode", source.join("k8s"), out).quietly()
    });
    let advice = format!("set {SOURCE_VARIABLE} to a checkout of kubernetes-sigs/agent-sandbox");
    built.inspect_err(|error| eprintln!("lab: THE LAB WILL LACK AGENT-SANDBOX; {advice}: {error:#}")).ok()
}

/// A directory with the archives of the router, and of the Python image with upstream's own server.
pub fn archives(release: &Path, standard: &Path) -> Result<PathBuf> {
    cache::product("agent-sandbox-images", &[&format!("{release:?} {standard:?}")], |out| {
        let (tree, python) = (out.join("tree"), Image::load(&standard.join("python.tar"))?);
        for (name, base) in [("sandbox-router", Image::scratch()), ("sandboxd", python)] {
            cmd!("install", "-Dt", tree, release.join(name)).quietly()?;
            images::save(base.layer(Blob::tar(&tree, [name])?).set("Cmd", [format!("/{name}")]), name, out)?;
        }
        Ok(fs::remove_dir_all(tree)?)
    })
}
