//! What the guests of the row `work` do.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tiffin_bare::{CONTAINER, network, sh};
use tiffin_proto::guest;
use tiffin_vm::agent::Agent;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::monitor::succeed;
use crate::job::{Sample, Task};

const DIRECTORIES: usize = 100;
const FILES_IN_EACH: usize = 100;
const FILE_BYTES: usize = 1024;

/// In each direction.
const TCP_BYTES: usize = 128 << 20;
const CHUNK_BYTES: usize = 128 << 10;

/// Gives the guest what the task needs.
pub async fn prepare(task: Task, agent: &Agent) -> Result<()> {
    if task != Task::Untar {
        return Ok(());
    }
    let command = ["sh", "-c", "cat >/files.tar && sync"].map(String::from);
    let copy = agent.exec(CONTAINER, guest::Command::Args(command.into()), true).await?;
    copy.handle().write_stdin(&archive()?).await?;
    copy.handle().close_stdin()?;
    succeed(copy.finish().await?)
}

pub async fn time(task: Task, agent: &Agent) -> Result<Sample> {
    let script = match task {
        Task::Compute => "exec python3 -S -c 'sum(n * n for n in range(2_000_000))'",
        Task::Numpy => "exec python3 -c 'import numpy'",
        Task::Untar => "mkdir /tmp/$$ && exec tar -xf /files.tar -C /tmp/$$",
        Task::Tcp => return transfer(agent).await,
    };
    let began = Instant::now();
    sh(agent, script).await?;
    Ok(Sample::time(began.elapsed()))
}

fn archive() -> Result<Vec<u8>> {
    let tree = tempfile::tempdir_in("/dev/shm")?;
    for directory in (0..DIRECTORIES).map(|number| tree.path().join(number.to_string())) {
        fs::create_dir(&directory)?;
        (0..FILES_IN_EACH).try_for_each(|number| fs::write(directory.join(number.to_string()), [b'x'; FILE_BYTES]))?;
    }
    let tar = Command::new("tar").args(["--create", "."]).current_dir(&tree).output()?;
    ensure!(tar.status.success(), "tar failed: {}", String::from_utf8_lossy(&tar.stderr));
    Ok(tar.stdout)
}

/// The guest sends, and then receives as much.
async fn transfer(agent: &Agent) -> Result<Sample> {
    let listener = TcpListener::bind((network::HOST, 0)).await?;
    let (host, port) = (network::HOST, listener.local_addr()?.port());
    let send = format!("dd if=/dev/zero bs={CHUNK_BYTES} count={} status=none", TCP_BYTES / CHUNK_BYTES);
    let script = format!("exec bash -ec 'exec 3<>/dev/tcp/{host}/{port}; {send} >&3; exec wc -c <&3'");

    let began = Instant::now();
    let (received, (sending, receiving)) = tokio::try_join!(sh(agent, &script), serve(listener))?;
    let sample = Sample::time(began.elapsed());
    ensure!(received == TCP_BYTES.to_string(), "the guest has received {received} of {TCP_BYTES} bytes");
    let rate = |time: Duration| (TCP_BYTES >> 20) as f64 / time.as_secs_f64();
    Ok(sample.note("from the guest (MiB/s)", rate(sending)).note("to the guest (MiB/s)", rate(receiving)))
}

/// Gives the time that each direction took.
async fn serve(listener: TcpListener) -> Result<(Duration, Duration)> {
    let (mut stream, _) = listener.accept().await?;
    let (began, mut chunk) = (Instant::now(), vec![0; CHUNK_BYTES]);
    for _ in 0..TCP_BYTES / CHUNK_BYTES {
        stream.read_exact(&mut chunk).await?;
    }
    let turned = Instant::now();
    for _ in 0..TCP_BYTES / CHUNK_BYTES {
        stream.write_all(&chunk).await?;
    }
    stream.shutdown().await?;
    // The guest closes its end once it has read all.
    stream.read_to_end(&mut chunk).await?;
    Ok((turned - began, turned.elapsed()))
}
