//! Messages of `runtime.v1` that k8s-cri lacks, or that must not pass through its types.
//!
//! A configuration stays bytes, which on the wire is the same as a message. Decoding it would drop newer fields, and
//! refuse a variable that is not UTF-8.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hyper::body::Bytes;
use prost::Message;
use tonic::{Result, Status};

#[derive(Message)]
pub struct CheckpointPodRequest {
    #[prost(string, tag = 1)]
    pub pod_sandbox_id: String,
    #[prost(string, tag = 2)]
    pub output_path: String,
    #[prost(string, repeated, tag = 3)]
    pub container_ids: Vec<String>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub options: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct RestorePodRequest {
    #[prost(string, tag = 1)]
    pub checkpoint_path: String,
    #[prost(bytes = "bytes", tag = 2)]
    pub config: Bytes,
    #[prost(string, tag = 3)]
    pub runtime_handler: String,
    #[prost(btree_map = "string, string", tag = 4)]
    pub options: BTreeMap<String, String>,
    #[prost(bytes = "bytes", repeated, tag = 5)]
    pub container_configs: Vec<Bytes>,
}

#[derive(Message)]
pub struct RestorePodResponse {
    #[prost(string, tag = 1)]
    pub pod_sandbox_id: String,
    #[prost(message, repeated, tag = 2)]
    pub restored_containers: Vec<RestoredContainer>,
}

#[derive(Message)]
pub struct RestoredContainer {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub container_id: String,
}

#[derive(Message)]
pub struct RunPodSandboxRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub config: Bytes,
    #[prost(string, tag = 2)]
    pub runtime_handler: String,
}

#[derive(Message)]
pub struct CreateContainerRequest {
    #[prost(string, tag = 1)]
    pub pod_sandbox_id: String,
    #[prost(bytes = "bytes", tag = 2)]
    pub config: Bytes,
    #[prost(bytes = "bytes", tag = 3)]
    pub sandbox_config: Bytes,
}

/// The configurations of a sandbox and of a container both begin with their metadata.
#[derive(Message)]
struct Config {
    #[prost(bytes = "bytes", tag = 1)]
    metadata: Bytes,
}

pub fn metadata<Metadata: Message + Default>(config: &[u8]) -> Result<Metadata> {
    let metadata = Config::decode(config).and_then(|config| Metadata::decode(config.metadata));
    metadata.map_err(|error| Status::invalid_argument(format!("cannot read a configuration: {error}")))
}

pub fn refuse_options(options: &BTreeMap<String, String>) -> Result<()> {
    let unknown = |key| Status::invalid_argument(format!("the option {key:?} is unknown; tiffin has none"));
    options.keys().next().map(unknown).map_or(Ok(()), Err)
}

pub fn absolute<'a>(field: &str, path: &'a str) -> Result<&'a Path> {
    let relative = || Status::invalid_argument(format!("{field} is {path:?}, but must be an absolute path"));
    Some(Path::new(path)).filter(|path| path.is_absolute()).ok_or_else(relative)
}

/// Checks that a list of ids or names has some, and that each is there once and is not empty.
pub fn distinct<'a>(field: &str, names: &'a [String]) -> Result<BTreeSet<&'a String>> {
    let mut seen = BTreeSet::new();
    let fault = match names.iter().find(|name| name.is_empty() || !seen.insert(*name)) {
        Some(name) if name.is_empty() => "has an entry that names no container".into(),
        Some(name) => format!("has {name:?} twice"),
        None if names.is_empty() => "is empty".into(),
        None => return Ok(seen),
    };
    Err(Status::invalid_argument(format!("{field} {fault}")))
}
