//! The proxy's own calls to containerd.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use k8s_cri::v1::{
    ContainerState, ContainerStatusRequest, ContainerStatusResponse, ListPodSandboxRequest, ListPodSandboxResponse,
    PodSandboxMetadata, PodSandboxState, PodSandboxStatusRequest, PodSandboxStatusResponse, RemovePodSandboxRequest,
    StatusRequest, StatusResponse,
};
use prost::Message;
use serde_json::Value;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Result, Status};
use tonic_prost::ProstCodec;

use crate::call::{MAX_MESSAGE, SERVICE};
use crate::record::Process;

/// These calls can outlive the one that they serve, so they have a limit of their own.
const PATIENCE: Duration = Duration::from_mins(10);

pub struct Containerd(Grpc<Channel>);

pub struct Sandbox {
    pub id: String,
    pub metadata: PodSandboxMetadata,
    pub is_ready: bool,
}

pub struct Container {
    pub id: String,
    pub sandbox_id: String,
    pub name: String,
    is_running: bool,
    image_id: String,
    info: Value,
}

impl Container {
    pub fn require_running(&self) -> Result<()> {
        let stopped = || Status::failed_precondition(format!("container {:?} ({}) is not running", self.name, self.id));
        self.is_running.then_some(()).ok_or_else(stopped)
    }

    pub fn process(&self) -> Result<Process> {
        let unclear = |error| Status::internal(format!("cannot read containerd's spec of {:?}: {error}", self.name));
        Process::new(&self.image_id, &self.info).map_err(unclear)
    }
}

impl Containerd {
    pub fn new(socket: &Path) -> anyhow::Result<Self> {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(PATIENCE).connect_lazy();
        Ok(Self(Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE)))
    }

    pub async fn call<Answer: Message + Default + 'static>(
        &self,
        method: &str,
        asked: impl Message + 'static,
    ) -> Result<Answer> {
        let path = format!("{SERVICE}{method}").parse().expect("a method's name is a valid path");
        let mut grpc = self.0.clone();
        grpc.ready().await.map_err(|error| Status::unavailable(format!("cannot reach containerd: {error}")))?;
        let answer = grpc.unary(Request::new(asked), path, ProstCodec::default()).await;
        let named = |status: Status| Status::new(status.code(), format!("containerd's {method}: {}", status.message()));
        Ok(answer.map_err(named)?.into_inner())
    }

    /// No name stands for containerd's default handler.
    pub async fn is_tiffin(&self, handler: &str) -> Result<bool> {
        if !handler.is_empty() {
            return Ok(tiffin_api::is_runtime_class(handler));
        }
        let StatusResponse { info, .. } = self.call("Status", StatusRequest { verbose: true }).await?;
        let config = verbose(&info, "config")?;
        Ok(config["containerd"]["defaultRuntimeName"].as_str().is_some_and(tiffin_api::is_runtime_class))
    }

    /// Gives none for a sandbox of another runtime.
    pub async fn tiffin_sandbox(&self, id: &str) -> Result<Option<Sandbox>> {
        let asked = PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: false };
        let status = self.call::<PodSandboxStatusResponse>("PodSandboxStatus", asked).await?.status.unwrap_or_default();
        let is_ready = status.state() == PodSandboxState::SandboxReady;
        let sandbox = Sandbox { id: status.id, metadata: status.metadata.unwrap_or_default(), is_ready };
        Ok(self.is_tiffin(&status.runtime_handler).await?.then_some(sandbox))
    }

    pub async fn container(&self, id: &str) -> Result<Container> {
        let asked = ContainerStatusRequest { container_id: id.into(), verbose: true };
        let ContainerStatusResponse { status, info } = self.call("ContainerStatus", asked).await?;
        let (status, info) = (status.unwrap_or_default(), verbose(&info, "info")?);
        Ok(Container {
            is_running: status.state() == ContainerState::ContainerRunning,
            id: status.id,
            sandbox_id: info["sandboxID"].as_str().unwrap_or_default().into(),
            name: status.metadata.unwrap_or_default().name,
            image_id: status.image_id,
            info,
        })
    }

    /// containerd has at most one sandbox with the same metadata.
    pub async fn find_sandbox(&self, metadata: &PodSandboxMetadata) -> Result<Option<String>> {
        let ListPodSandboxResponse { items } = self.call("ListPodSandbox", ListPodSandboxRequest::default()).await?;
        Ok(items.into_iter().find(|sandbox| sandbox.metadata.as_ref() == Some(metadata)).map(|sandbox| sandbox.id))
    }

    /// Stops it first, and removes its containers too.
    pub async fn remove_sandbox(&self, metadata: &PodSandboxMetadata) -> Result<()> {
        match self.find_sandbox(metadata).await? {
            Some(pod_sandbox_id) => self.call("RemovePodSandbox", RemovePodSandboxRequest { pod_sandbox_id }).await,
            None => Ok(()),
        }
    }
}

fn verbose(info: &HashMap<String, String>, key: &str) -> Result<Value> {
    serde_json::from_str(info.get(key).map_or("", String::as_str))
        .map_err(|error| Status::internal(format!("cannot read {key:?} in containerd's verbose status: {error}")))
}
