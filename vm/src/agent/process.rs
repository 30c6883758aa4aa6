//! A process in the guest, as the host sees it.

use std::mem;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tiffin_proto::guest::{Control, Exit, MAX_CHUNK, Output, Request, WINDOW, cost};
use tokio::sync::Semaphore;

use super::connection::{Connection, Exchange};

const MAX_COLLECTED: usize = 16 << 20;

/// Output that is not taken stalls this process and no other. Dropping this closes the process's
/// input and discards its output, but lets it live.
pub struct Process {
    exchange: Exchange,
    /// The cost of output that has been taken and not yet credited.
    consumed: usize,
}

/// Steers a process. Signals, sizes and the close do nothing once it has exited.
#[derive(Clone)]
pub struct Handle {
    connection: Arc<Connection>,
    id: u64,
    input_credit: Arc<Semaphore>,
}

#[derive(Debug)]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit: Exit,
}

impl Process {
    pub(super) async fn launch(connection: &Arc<Connection>, request: Request) -> Result<Self> {
        let mut exchange = connection.open(request)?;
        exchange.answer().await?;
        Ok(Self { exchange, consumed: 0 })
    }

    pub fn handle(&self) -> Handle {
        let Exchange { connection, id, input_credit, .. } = &self.exchange;
        Handle { connection: connection.clone(), id: *id, input_credit: input_credit.clone() }
    }

    /// The next output; the exit is the last. A call that is dropped loses nothing.
    pub async fn next(&mut self) -> Result<Output> {
        let output = self.exchange.output().await?;
        if let Output::Stdout(chunk) | Output::Stderr(chunk) = &output {
            self.consumed += cost(chunk);
        }
        if self.consumed >= WINDOW / 2 {
            // If the connection has ended, that is reported after the output that did arrive.
            let _ = self.exchange.connection.control(self.exchange.id, Control::Credit(mem::take(&mut self.consumed)));
        }
        Ok(output)
    }

    /// Collects the output, up to 16 MiB, and the exit.
    pub async fn finish(mut self) -> Result<Finished> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                Output::Stdout(chunk) => stdout.extend(chunk),
                Output::Stderr(chunk) => stderr.extend(chunk),
                Output::Exit(exit) => return Ok(Finished { stdout, stderr, exit }),
            }
            ensure!(stdout.len() + stderr.len() <= MAX_COLLECTED, "the process wrote over {MAX_COLLECTED} bytes");
        }
    }
}

impl Handle {
    /// Waits while the process does not read, and fails once it has exited.
    pub async fn write_stdin(&self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(MAX_CHUNK) {
            let credit = self.input_credit.acquire_many(cost(chunk) as u32).await;
            credit.ok().context("the process takes no more input")?.forget();
            self.connection.control(self.id, Control::Stdin(chunk.to_vec()))?;
        }
        Ok(())
    }

    /// The process sees the end of its input after all that was written before.
    pub fn close_stdin(&self) -> Result<()> {
        self.connection.control(self.id, Control::CloseStdin)
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.connection.control(self.id, Control::Resize { rows, columns })
    }

    pub fn kill_group(&self) -> Result<()> {
        self.connection.control(self.id, Control::KillGroup)
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        self.connection.control(self.id, Control::Signal(signal))
    }
}
