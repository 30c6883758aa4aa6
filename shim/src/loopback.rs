//! Carries connections from the loopback of the pod's network namespace, which `kubectl port-forward` dials, to the guest's.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::socket::{setsockopt, sockopt};
use tiffin_egress::Loopback;
use tiffin_proto::guest::Output;
use tiffin_vm::agent::{Agent, Process};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::WriteHalf;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::deadline::in_time;
use crate::pod::Pod;
use crate::sdk;
use crate::stdio::copy_input;

/// Each can hold a window of the guest's output. Further ones wait for their turn.
const MAX_CONNECTIONS: usize = 200;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// Only a probe tells a client that has gone from one that has stopped sending.
const PROBE_AFTER_SECONDS: u32 = 15;

pub async fn relay(pod: &Arc<Pod>, loopback: Loopback) -> Infallible {
    let turns = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let turn = turns.clone().acquire_owned().await.ok();
        match loopback.accept().await {
            Ok((client, sdk::PORT)) if pod.settings().sdk_container.is_some() => sdk::serve(pod, client, turn),
            Ok((mut client, port)) => {
                let agent = pod.vm().agent().clone();
                tokio::spawn(async move {
                    if let Err(error) = carry(&agent, &mut client, port).await {
                        log::info!("a connection to port {port} has ended: {error:#}");
                        // The reset is what tells the user of the failure.
                        let _ = client.set_zero_linger();
                    }
                    drop(turn);
                });
            }
            Err(error) => {
                log::warn!("cannot accept a forwarded connection: {error:#}");
                sleep(ACCEPT_AGAIN_AFTER).await;
            }
        }
    }
}

async fn carry(agent: &Agent, client: &mut TcpStream, port: u16) -> Result<()> {
    client.set_nodelay(true)?;
    setsockopt(client, sockopt::KeepAlive, &true)?;
    setsockopt(client, sockopt::TcpKeepIdle, &PROBE_AFTER_SECONDS)?;
    let server = in_time(agent.connect(port)).await?;
    let (handle, (mut reader, writer)) = (server.handle(), client.split());
    let requests = async {
        copy_input(&mut reader, &handle).await?;
        reader.ready(Interest::ERROR).await?;
        bail!("its client has gone")
    };
    tokio::select! {
        biased;
        ended = copy_replies(server, writer) => ended,
        failed = requests => failed,
    }
}

async fn copy_replies(mut server: Process, mut client: WriteHalf<'_>) -> Result<()> {
    loop {
        match server.next().await? {
            Output::Stdout(bytes) if bytes.is_empty() => client.shutdown().await?,
            Output::Stdout(bytes) | Output::Stderr(bytes) => client.write_all(&bytes).await?,
            Output::Exit(_) => return Ok(()),
        }
    }
}
