//! Copies a process's stdio between the guest and containerd's FIFOs.

use std::time::Duration;

use anyhow::{Context, Result};
use containerd_shim::asynchronous::io::Stdio;
use tiffin_proto::guest::{Exit, Output};
use tiffin_vm::agent::{Handle, Process};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{OpenOptions, Receiver, Sender};
use tokio::sync::watch;
use tokio::time::sleep;

const INPUT_CHUNK: usize = 32 << 10;
/// How long a killed process's output may still wait for a reader.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct Fifos {
    pub stdin: Option<Receiver>,
    pub stdout: Option<Sender>,
    pub stderr: Option<Sender>,
}

/// The shim's own writer on stdin. containerd's may come and go; the input ends only once this is dropped too.
pub struct StdinHold(#[expect(dead_code)] Sender);

impl Fifos {
    /// Writers are opened for reading as well, so that a restart of containerd holds output up and breaks no pipe.
    pub fn open(stdio: &Stdio) -> Result<(Self, Option<StdinHold>)> {
        let writer = |path: &str| {
            let open = || OpenOptions::new().read_write(true).open_sender(path);
            (!path.is_empty()).then(open).transpose().with_context(|| format!("cannot open the FIFO {path:?}"))
        };
        let stdin = (!stdio.stdin.is_empty()).then(|| OpenOptions::new().open_receiver(&stdio.stdin));
        let stdin = stdin.transpose().with_context(|| format!("cannot open the FIFO {:?}", stdio.stdin))?;
        let fifos = Self { stdin, stdout: writer(&stdio.stdout)?, stderr: writer(&stdio.stderr)? };
        Ok((fifos, writer(&stdio.stdin)?.map(StdinHold)))
    }

    /// Gives the exit after all output. A reader that has stalled holds it up only until the process is `killed`.
    pub async fn copy(&mut self, mut process: Process, mut killed: watch::Receiver<bool>) -> Result<Exit> {
        let Self { stdin, stdout, stderr } = self;
        let handle = process.handle();
        let input = async {
            if let Some(stdin) = stdin {
                // An error means that the process takes no more input.
                let _ = copy_input(stdin, &handle).await;
            }
            std::future::pending().await
        };
        let output = async {
            loop {
                match process.next().await? {
                    Output::Stdout(bytes) => write(stdout, &bytes, &mut killed).await,
                    Output::Stderr(bytes) => write(stderr, &bytes, &mut killed).await,
                    Output::Exit(exit) => return Ok(exit),
                }
            }
        };
        tokio::select! {
            exit = output => exit,
            never = input => never,
        }
    }
}

pub async fn copy_input(mut input: impl AsyncRead + Unpin, process: &Handle) -> Result<()> {
    let mut chunk = Vec::with_capacity(INPUT_CHUNK);
    while input.read_buf(&mut chunk).await? > 0 {
        process.write_stdin(&chunk).await?;
        chunk.clear();
    }
    process.close_stdin()
}

/// Closes a FIFO that cannot be written, and discards from then on.
async fn write(fifo: &mut Option<Sender>, bytes: &[u8], killed: &mut watch::Receiver<bool>) {
    let Some(sender) = fifo else { return };
    let give_up = async {
        drop(killed.wait_for(|&killed| killed).await);
        sleep(LAST_WAIT).await;
    };
    let written = tokio::select! {
        biased;
        result = sender.write_all(bytes) => result.is_ok(),
        () = give_up => false,
    };
    if !written {
        *fifo = None;
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::Mode;
    use nix::unistd::mkfifo;

    use super::*;

    fn fifo(directory: &tempfile::TempDir) -> String {
        let path = directory.path().join("fifo");
        mkfifo(&path, Mode::S_IRWXU).unwrap();
        path.to_str().unwrap().into()
    }

    #[tokio::test]
    async fn o2_output_waits_for_the_next_reader() {
        let directory = tempfile::tempdir().unwrap();
        let path = fifo(&directory);
        let (mut fifos, _) = Fifos::open(&Stdio::new("", &path, "", false)).unwrap();
        drop(OpenOptions::new().open_receiver(&path).unwrap());
        write(&mut fifos.stdout, b"kept", &mut watch::channel(false).1).await;
        let (mut reader, mut text) = (OpenOptions::new().open_receiver(&path).unwrap(), String::new());
        drop(fifos);
        reader.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "kept");
    }

    #[tokio::test]
    async fn a_stalled_reader_does_not_hold_up_a_killed_process() {
        let directory = tempfile::tempdir().unwrap();
        let (mut fifos, _) = Fifos::open(&Stdio::new("", &fifo(&directory), "", false)).unwrap();
        write(&mut fifos.stdout, &vec![0; 1 << 20], &mut watch::channel(true).1).await;
        assert!(fifos.stdout.is_none());
    }
}
