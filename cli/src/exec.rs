//! Has a pod's shim carry out one of its built-in commands.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::AttachParams;
use tiffin_api::{Snapshot, check_running};
use tiffin_proto::builtin::{Builtin, SnapshotRef, Verb};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::screen::qualified_name;
use crate::session::Session;

const BUFFER: usize = 1 << 20;
const MAX_COMPLAINT: u64 = 16 << 10;

pub enum Job<'a> {
    Reset,
    Export(&'a mut File),
    Import(&'a mut File),
}

impl Session {
    pub(crate) async fn exec(&self, pod: &Pod, snapshot: &Snapshot, job: Job<'_>) -> Result<()> {
        let (verb, activity) = match job {
            Job::Reset => (Verb::Reset, format!("resetting {}", qualified_name(pod))),
            Job::Export(_) => (Verb::Export, format!("exporting {}", qualified_name(snapshot))),
            Job::Import(_) => (Verb::Import, format!("importing {}", qualified_name(snapshot))),
        };
        self.screen.progress(activity.clone());
        let snapshot = SnapshotRef { name: snapshot.name_any(), uid: snapshot.uid().unwrap_or_default() };
        let streams = AttachParams::default().container(running_container(pod)?);
        let streams = streams.stdin(verb == Verb::Import).stdout(verb == Verb::Export);
        let streams = streams.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let mut process = self.api::<Pod>().exec(&pod.name_any(), Builtin { verb, snapshot }.args(), &streams).await?;

        let (stdin, stdout) = (process.stdin(), process.stdout());
        let (stderr, status) = process.stderr().zip(process.take_status()).context("the exec has no status")?;
        let (source, sink) = match job {
            Job::Reset => (None, None),
            Job::Export(file) => (None, stdout.zip(Some(file))),
            Job::Import(file) => (Some(file).zip(stdin), None),
        };
        let send = async {
            if let Some((file, stdin)) = source {
                self.copy(file, stdin, &activity).await?;
            }
            std::future::pending().await
        };
        let receive = async {
            match sink {
                Some((stdout, file)) => self.copy(stdout, file, &activity).await,
                None => Ok(()),
            }
        };
        // The command may end before it has read all its input.
        let ((), complaint) = tokio::select! {
            failure = send => return failure,
            output = async { tokio::try_join!(receive, read_complaint(stderr)) } => output?,
        };
        match status.await {
            Some(status) if status.status.as_deref() == Some("Success") => Ok(()),
            _ if !complaint.is_empty() => bail!("{complaint}"),
            Some(status) => bail!("{}", status.message.unwrap_or_default()),
            None => {
                process.join().await?;
                bail!("the connection broke")
            }
        }
    }

    async fn copy(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, what: &str) -> Result<()> {
        let (mut buffer, mut total) = (vec![0; BUFFER], 0);
        loop {
            let length = from.read(&mut buffer).await?;
            if length == 0 {
                return Ok(to.shutdown().await?);
            }
            to.write_all(&buffer[..length]).await?;
            total += length;
            self.screen.progress(format!("{what}: {} MiB", total >> 20));
        }
    }
}

/// Any will do, since the guest never sees the command.
pub fn running_container(pod: &Pod) -> Result<&str> {
    check_running(pod).map_err(anyhow::Error::msg)?;
    let mut all =
        pod.status.iter().flat_map(|it| it.container_statuses.iter().chain(&it.init_container_statuses)).flatten();
    let running = all.find(|container| container.state.as_ref().is_some_and(|state| state.running.is_some()));
    Ok(&running.context("none of its containers is running")?.name)
}

async fn read_complaint(stderr: impl AsyncRead + Unpin) -> Result<String> {
    let mut bytes = Vec::new();
    stderr.take(MAX_COMPLAINT).read_to_end(&mut bytes).await?;
    let text = String::from_utf8_lossy(&bytes);
    ensure!(bytes.len() < MAX_COMPLAINT as usize, "{text}");
    Ok(text.trim().into())
}
