//! Learns from containerd's gRPC API which layers it has unpacked.
//!
//! The snapshotter's directories alone cannot tell a whole layer from one that is being unpacked, or from a
//! container's writable layer. A snapshot that containerd has committed never changes again.

use std::path::PathBuf;

use anyhow::{Context, Result};
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

const NAMESPACE: &str = "k8s.io";
const SNAPSHOTTER: &str = "overlayfs";
const SUBSCRIBE: &str = "/containerd.services.events.v1.Events/Subscribe";

pub struct Pulls {
    client: Grpc<Channel>,
    commits: Streaming<Envelope>,
}

impl Pulls {
    pub async fn watch(socket: &str) -> Result<Self> {
        let socket = socket.trim_start_matches("unix://");
        let mut client = Grpc::new(Endpoint::from_shared(format!("unix://{socket}"))?.connect().await?);
        let filter = format!(r#"namespace=={NAMESPACE},topic=="/snapshot/commit",event.snapshotter=={SNAPSHOTTER}"#);
        client.ready().await?;
        let commits =
            client.server_streaming(request(Subscribe { filter })?, SUBSCRIBE.parse()?, ProstCodec::default());
        Ok(Self { commits: commits.await?.into_inner(), client })
    }

    /// The name of the next snapshot that is committed.
    pub async fn next(&mut self) -> Result<String> {
        let envelope = self.commits.message().await?.context("containerd has ended its events")?;
        Ok(Commit::decode(&*envelope.event.unwrap_or_default().value)?.name)
    }

    /// A committed snapshot's directory, and its size. Only the mount of a view of it names the directory.
    pub async fn locate(&mut self, name: &str) -> Result<(PathBuf, u64)> {
        let view = format!("tiffin-{}-{name}", std::process::id());
        let Usage { size } = self.snapshots("Usage", name, "").await?;
        let Mounts { mounts } = self.snapshots("View", &view, name).await?;
        // The view has no lease, so containerd may have collected it, and otherwise will.
        let _: Result<()> = self.snapshots("Remove", &view, "").await;
        let mount = mounts.first().context("its view has no mount")?;
        let lower = mount.options.iter().find_map(|option| option.strip_prefix("lowerdir=")?.split(':').next());
        Ok((lower.unwrap_or(&mount.source).into(), size))
    }

    async fn snapshots<T: Message + Default + 'static>(&mut self, method: &str, key: &str, parent: &str) -> Result<T> {
        let path = format!("/containerd.services.snapshots.v1.Snapshots/{method}").parse()?;
        let snapshot = Snapshot { snapshotter: SNAPSHOTTER.into(), key: key.into(), parent: parent.into() };
        self.client.ready().await?;
        Ok(self.client.unary(request(snapshot)?, path, ProstCodec::default()).await?.into_inner())
    }
}

fn request<T>(message: T) -> Result<Request<T>> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", NAMESPACE.parse()?);
    Ok(request)
}

// Of containerd's messages, the fields that are needed here.

#[derive(Message)]
struct Subscribe {
    #[prost(string, tag = "1")]
    filter: String,
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "4")]
    event: Option<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct Commit {
    #[prost(string, tag = "2")]
    name: String,
}

/// The request of each method of `Snapshots`.
#[derive(Message)]
struct Snapshot {
    #[prost(string, tag = "1")]
    snapshotter: String,
    #[prost(string, tag = "2")]
    key: String,
    #[prost(string, tag = "3")]
    parent: String,
}

#[derive(Message)]
struct Usage {
    #[prost(uint64, tag = "1")]
    size: u64,
}

#[derive(Message)]
struct Mounts {
    #[prost(message, repeated, tag = "1")]
    mounts: Vec<Mount>,
}

#[derive(Message)]
struct Mount {
    #[prost(string, tag = "2")]
    source: String,
    #[prost(string, repeated, tag = "4")]
    options: Vec<String>,
}
