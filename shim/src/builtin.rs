//! The commands that the shim carries out itself.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use tiffin_proto::Fd;
use tiffin_proto::builtin::{Builtin, Verb};
use tiffin_proto::node::Request;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::pod::Pod;
use crate::process::Process;
use crate::stdio::Fifos;
use crate::{node, reset};

const BUFFER_BYTES: usize = 64 << 10;
/// The daemon serves only a few archives at once.
const STALLED_AFTER: Duration = Duration::from_secs(300);

pub async fn run(pod: Arc<Pod>, builtin: Builtin, process: Arc<Process>) {
    let work = async {
        let Ok(mut fifos) = process.fifos().await else { return 1 };
        let Err(error) = carry_out(&pod, builtin, &mut fifos).await else { return 0 };
        if let Some(stderr) = &mut fifos.stderr {
            // The exit code still says that it failed.
            let _ = stderr.write_all(format!("{error:#}\n").as_bytes()).await;
        }
        1
    };
    process.stand_for(work).await;
}

/// An archive goes through a pipe of the shim's, so that the daemon sees its end when the command is killed.
async fn carry_out(pod: &Arc<Pod>, Builtin { verb, snapshot }: Builtin, fifos: &mut Fifos) -> Result<()> {
    let id = pod.sandbox.pod.clone();
    match verb {
        Verb::Reset => reset::reset(pod, Some(snapshot)).await,
        Verb::Export => {
            let (stdout, (writer, reader)) =
                (fifos.stdout.as_mut().context("it has no standard output")?, pipe::pipe()?);
            let request = Request::Export { pod: id, snapshot, archive: Fd::new(writer.into_blocking_fd()?) };
            tokio::try_join!(node::call_once(request), copy(reader, stdout)).map(drop)
        }
        Verb::Import => {
            let (stdin, (writer, reader)) = (fifos.stdin.as_mut().context("it has no standard input")?, pipe::pipe()?);
            let request = Request::Import { pod: id, snapshot, archive: Fd::new(reader.into_blocking_fd()?) };
            tokio::select! {
                result = node::call_once(request) => result,
                // The daemon says why it reads no more, or that the archive was cut short.
                never = copy(stdin, writer).then(|_| std::future::pending()) => never,
            }
        }
    }
}

async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    loop {
        let step = async {
            from.read_buf(&mut buffer).await?;
            to.write_all(&buffer).await
        };
        timeout(STALLED_AFTER, step).await.context("the archive has stalled")??;
        if buffer.is_empty() {
            return Ok(());
        }
        buffer.clear();
    }
}
