//! Requests to `tiffin-node`, which writes and reads the archives.

use std::fs::File;
use std::io;
use std::path::Path;

use k8s_cri::v1::PodSandboxMetadata;
use tiffin_proto::Fd;
use tiffin_proto::channel::Channel;
use tiffin_proto::node::{PodRef, Request, SOCKET};
use tonic::{Result, Status};

/// Dropping the future cancels the writing.
pub async fn checkpoint(pod: &PodSandboxMetadata, containers: Option<Vec<String>>, archive: File) -> Result<()> {
    ask(Request::Checkpoint { pod: reference(pod), containers, archive: Fd::new(archive) }).await.map(drop)
}

/// For as long as the result is kept, this pod's sandbox starts from the archive.
pub async fn expect(pod: &PodSandboxMetadata, archive: File) -> Result<Channel> {
    ask(Request::Expect { pod: reference(pod), archive: Fd::new(archive) }).await
}

async fn ask(request: Request) -> Result<Channel> {
    let absent = |error| Status::unavailable(format!("cannot reach tiffin-node at {SOCKET}: {error}"));
    let mut channel = Channel::connect(Path::new(SOCKET)).map_err(absent)?;
    match channel.call(&request).await {
        Ok(()) => Ok(channel),
        Err(error) if error.kind() == io::ErrorKind::Other => Err(Status::unknown(error.to_string())),
        Err(error) => Err(absent(error)),
    }
}

fn reference(pod: &PodSandboxMetadata) -> PodRef {
    PodRef { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }
}
