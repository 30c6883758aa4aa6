//! The commands that the shim carries out itself.

use std::sync::Arc;

use anyhow::{Context, Result};
use tiffin_proto::Fd;
use tiffin_proto::builtin::{Builtin, Verb};
use tiffin_proto::node::Request;
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};
use tokio::net::unix::pipe;

use crate::pod::Pod;
use crate::process::Process;
use crate::stdio::Fifos;
use crate::{node, reset};

const BUFFER_BYTES: usize = 64 << 10;

pub async fn run(pod: Arc<Pod>, builtin: Builtin, process: Arc<Process>) {
    let work = async {
        let Ok(mut fifos) = process.fifos().await else { return 1 };
        let Err(error) = carry_out(pod, builtin, &mut fifos).await else { return 0 };
        if let Some(stderr) = &mut fifos.stderr {
            // The exit code still says that it failed.
            let _ = stderr.write_all(format!("{error:#}\n").as_bytes()).await;
        }
        1
    };
    process.stand_for(work).await;
}

/// An archive goes through a pipe of the shim's, so that the daemon sees its end when the command is killed.
async fn carry_out(pod: Arc<Pod>, Builtin { verb, snapshot }: Builtin, fifos: &mut Fifos) -> Result<()> {
    let (id, (mut writer, reader)) = (pod.sandbox.pod.clone(), pipe::pipe()?);
    match verb {
        // It must not stop halfway.
        Verb::Reset => tokio::spawn(reset::reset(pod, snapshot)).await?,
        Verb::Export => {
            let stdout = fifos.stdout.as_mut().context("the command has no standard output")?;
            let request = Request::Export { pod: id, snapshot, archive: Fd::new(writer.into_blocking_fd()?) };
            let copy = async { Ok(copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, reader), stdout).await?) };
            tokio::try_join!(node::call_once(request), copy).map(drop)
        }
        Verb::Import => {
            let stdin = fifos.stdin.as_mut().context("the command has no standard input")?;
            let request = Request::Import { pod: id, snapshot, archive: Fd::new(reader.into_blocking_fd()?) };
            let copy = async move {
                // The daemon says why it reads no more, or that the archive was cut short.
                let _ = copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, stdin), &mut writer).await;
                drop(writer);
                std::future::pending().await
            };
            tokio::select! {
                result = node::call_once(request) => result,
                never = copy => never,
            }
        }
    }
}
