//! A CRI client. Its messages for the pod calls follow upstream's api.proto, and owe nothing to the proxy's.

use std::collections::HashMap;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, ensure};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use prost::Message;
use tiffin_e2e::PATIENCE;
use tokio::net::UnixStream;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::{BoxFuture, Service};
use tonic_prost::ProstCodec;

/// Of the tests' own containerd.
pub const NAME: &str = "cri-tests";
pub const PATIENT: Option<Duration> = Some(PATIENCE);
const ORIGIN: &str = "http://localhost";

#[derive(Clone, Message)]
pub struct CheckpointPodRequest {
    #[prost(string, tag = 1)]
    pub pod_sandbox_id: String,
    #[prost(string)]
    pub output_path: String,
    #[prost(string, repeated)]
    pub container_ids: Vec<String>,
    #[prost(map = "string, string")]
    pub options: HashMap<String, String>,
}

#[derive(Clone, Message)]
pub struct RestorePodRequest {
    #[prost(string, tag = 1)]
    pub checkpoint_path: String,
    #[prost(message)]
    pub config: Option<PodSandboxConfig>,
    #[prost(string)]
    pub runtime_handler: String,
    #[prost(map = "string, string")]
    pub options: HashMap<String, String>,
    #[prost(message, repeated)]
    pub container_configs: Vec<ContainerConfig>,
}

#[derive(Message)]
pub struct RestorePodResponse {
    #[prost(string, tag = 1)]
    pub pod_sandbox_id: String,
    #[prost(message, repeated)]
    pub restored_containers: Vec<RestoredContainer>,
}

#[derive(Message)]
pub struct RestoredContainer {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string)]
    pub container_id: String,
}

/// Unlike tonic's channel, it leaves a deadline to the server, so that a test sees what holds when that answers.
#[derive(Clone)]
pub struct Cri(SendRequest<Body>);

impl Service<Request<Body>> for Cri {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

impl Cri {
    /// To `cri` or `containerd`.
    pub async fn connect(socket: &str) -> Result<Self> {
        let socket = UnixStream::connect(format!("/run/{NAME}/{socket}.sock")).await?;
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub fn runtime(&self) -> RuntimeServiceClient<Self> {
        RuntimeServiceClient::with_origin(self.clone(), Uri::from_static(ORIGIN))
    }

    pub async fn checkpoint_container(&self, request: CheckpointContainerRequest) -> tonic::Result<()> {
        self.runtime().checkpoint_container(request).await.map(drop)
    }

    pub async fn checkpoint_pod(&self, request: CheckpointPodRequest, deadline: Option<Duration>) -> tonic::Result<()> {
        self.unary("/runtime.v1.RuntimeService/CheckpointPod", request, deadline).await
    }

    pub async fn restore_pod(
        &self,
        request: RestorePodRequest,
        deadline: Option<Duration>,
    ) -> tonic::Result<RestorePodResponse> {
        self.unary("/runtime.v1.RuntimeService/RestorePod", request, deadline).await
    }

    async fn unary<Answer: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: impl Message + 'static,
        deadline: Option<Duration>,
    ) -> tonic::Result<Answer> {
        let mut request = tonic::Request::new(message);
        deadline.into_iter().for_each(|deadline| request.set_timeout(deadline));
        let mut grpc = Grpc::with_origin(self.clone(), Uri::from_static(ORIGIN));
        Ok(grpc.unary(request, path.parse().unwrap(), ProstCodec::default()).await?.into_inner())
    }

    pub async fn start(&self, container: &str) -> Result<()> {
        self.runtime().start_container(StartContainerRequest { container_id: container.into() }).await?;
        Ok(())
    }

    pub async fn status(&self, container: &str) -> Result<ContainerStatus> {
        let request = ContainerStatusRequest { container_id: container.into(), verbose: false };
        Ok(self.runtime().container_status(request).await?.into_inner().status.unwrap_or_default())
    }

    pub async fn sh(&self, container: &str, script: &str) -> Result<String> {
        let cmd = ["sh", "-ec", script].map(String::from).into();
        let request = ExecSyncRequest { container_id: container.into(), cmd, timeout: PATIENCE.as_secs() as i64 };
        let ended = self.runtime().exec_sync(request).await?.into_inner();
        ensure!(ended.exit_code == 0, "{script}: {}", String::from_utf8_lossy(&ended.stderr));
        Ok(String::from_utf8(ended.stdout)?)
    }

    pub async fn remove(&self, sandbox: &str) -> Result<()> {
        self.runtime().remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: sandbox.into() }).await?;
        Ok(())
    }
}
