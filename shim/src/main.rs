//! The containerd shim. One process serves all tasks of a pod and owns its VM.
//!
//! ```text
//! containerd ── service ── pod ─┬─ task ── process ── stdio, builtin ── reset
//!                               ├─ start, machine
//!                               ├─ container ── spec, rootfs, late, devices, volumes ── mirror, shares
//!                               ├─ resize, memory_limit, clock, loopback
//!                               ├─ settings ── sdk, suspension
//! a clone, the daemon ── fork ──┴─ roster
//! ```

mod builtin;
mod cgroup;
mod clock;
mod container;
mod deadline;
mod devices;
mod directory;
mod error;
mod events;
mod fork;
mod late;
mod loopback;
mod machine;
mod memory_limit;
mod metrics;
mod mirror;
mod node;
mod pod;
mod process;
mod reset;
mod resize;
mod rootfs;
mod roster;
mod sandbox;
mod sdk;
mod service;
mod settings;
mod shares;
mod spec;
mod start;
mod stdio;
mod suspension;
mod task;
mod volumes;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::types::introspection::RuntimeInfo;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, DeleteResponse, Error, ExitSignal, Flags, Result, StartOpts};

use crate::directory::unless_missing;
use crate::events::Events;
use crate::sandbox::Sandbox;
use crate::service::Service;

const RUNTIME: &str = "io.containerd.tiffin.v2";
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";
/// Without `rro` here, the kubelet refuses `recursiveReadOnly`.
const FEATURES: &str = r#"{"ociVersionMin": "1.0.0", "ociVersionMax": "1.3.0", "mountOptions": ["ro", "rro", "rw"]}"#;
/// In the sandbox's bundle: where the shim listens for containerd.
const ADDRESS_FILE: &str = "address";

#[tokio::main(flavor = "current_thread")]
async fn main() {
    // Orphans go to the node's init: a clone's monitor descends from its source's, and outlives that shim.
    let config = Config { no_reaper: true, no_sub_reaper: true, ..Config::default() };
    containerd_shim::run::<Shim>(RUNTIME, Some(config)).await;
}

struct Shim {
    id: String,
    namespace: String,
    bundle: PathBuf,
    socket: String,
    exit: Arc<ExitSignal>,
}

#[async_trait]
impl containerd_shim::Shim for Shim {
    type T = Service;

    async fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        Self {
            id: flags.id.clone(),
            namespace: flags.namespace.clone(),
            bundle: Path::new(".").join(&flags.bundle),
            socket: flags.socket.clone(),
            exit: Arc::default(),
        }
    }

    async fn start_shim(&mut self, options: StartOpts) -> Result<String> {
        let spec = spec::load(&self.bundle).map_err(other)?;
        let sandbox = spec::annotation(&spec, "sandbox-id").map_err(other)?;
        if sandbox == self.id {
            fs::write(self.bundle.join(ADDRESS_FILE), options.socket_address(sandbox)).map_err(other)?;
        }
        containerd_shim::spawn(options, sandbox, Vec::new()).await
    }

    /// containerd also calls this for each container of a living pod, whose bundle has no address.
    async fn delete_shim(&mut self) -> Result<DeleteResponse> {
        if let Ok(address) = fs::read_to_string(self.bundle.join(ADDRESS_FILE)) {
            remove_socket(&address).map_err(other)?;
            let sandbox = spec::load(&self.bundle).and_then(|spec| Sandbox::new(&self.id, &spec)).map_err(other)?;
            sandbox.clean_up().await.map_err(other)?;
        }
        let exited_at = Some(SystemTime::now().into()).into();
        Ok(DeleteResponse { exit_status: process::LOST, exited_at, ..Default::default() })
    }

    async fn wait(&mut self) {
        self.exit.wait().await;
        if let Err(error) = remove_socket(&self.socket) {
            log::warn!("cannot remove {}: {error}", self.socket);
        }
    }

    async fn create_task_service(&self, publisher: RemotePublisher) -> Service {
        let events = Events::new(&publisher.address, &self.namespace);
        Service::new(events, self.exit.clone())
    }

    fn runtime_info(runtime: &str, _options: Option<&Any>) -> Result<RuntimeInfo> {
        let features = Any { type_url: FEATURES_TYPE.into(), value: FEATURES.into(), ..Default::default() };
        Ok(RuntimeInfo { name: runtime.into(), features: Some(features).into(), ..Default::default() })
    }
}

fn remove_socket(address: &str) -> std::io::Result<()> {
    unless_missing(fs::remove_file(address.trim_start_matches("unix://")))
}

fn other(error: impl Into<anyhow::Error>) -> Error {
    Error::Other(format!("{:#}", error.into()))
}
