//! Every process that the agent started, for as long as it runs or its output is open, and every connection.

use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};
use nix::poll::PollFd;
use nix::unistd::Pid;
use tiffin_proto::guest::Control;

use super::Process;
use super::connection::Connection;
use crate::host::Host;

/// Each can hold a window of input.
const MAX_CONNECTIONS: usize = 256;

#[derive(Default)]
pub struct Processes {
    processes: Vec<Process>,
    connections: Vec<Connection>,
}

impl Processes {
    pub fn add(&mut self, process: Process) {
        self.processes.push(process);
    }

    /// Dials `port` on the loopback. The outcome becomes the answer to request `id`.
    pub fn connect(&mut self, id: u64, port: u16) -> Result<()> {
        ensure!(self.connections.len() < MAX_CONNECTIONS, "the pod has {MAX_CONNECTIONS} forwarded connections open");
        self.connections.push(Connection::open(id, port)?);
        Ok(())
    }

    pub fn running(&mut self, pid: Pid) -> Option<&mut Process> {
        self.processes.iter_mut().find(|process| process.pid == pid && process.exit.is_none())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let connections = self.connections.iter().flat_map(Connection::interests);
        self.processes.iter().flat_map(Process::interests).chain(connections)
    }

    pub fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        self.processes.iter_mut().for_each(|process| process.pump(ready, buffer, host));
        self.connections.iter_mut().for_each(|connection| connection.pump(ready, buffer, host));
    }

    /// Reports the exits that are due, and forgets what is over.
    pub fn finish(&mut self, buffer: &mut [u8], host: &mut Host) {
        self.processes.retain_mut(|process| !process.finish(buffer, host));
        self.connections.retain_mut(|connection| !connection.finish(host));
    }

    pub fn control(&mut self, id: u64, control: Control) {
        if let Some(process) = self.processes.iter_mut().find(|process| process.flow.id() == Some(id)) {
            process.control(control);
        } else if let Some(connection) = self.connections.iter_mut().find(|it| it.flow.id() == Some(id)) {
            connection.flow.control(control);
        }
    }

    /// The host has gone. A container keeps its input open for whoever adopts it.
    pub fn detach_all(&mut self) {
        for process in &mut self.processes {
            process.flow.detach();
            process.flow.stdio.input.take_if(|_| !process.is_init);
        }
        self.connections.clear();
    }

    /// Gives an inherited container a new session. What it has written so far belongs in its source's log.
    pub fn attach(&mut self, pid: Pid, id: u64, stdin: bool, buffer: &mut [u8]) -> Result<()> {
        let process = self.running(pid).context("the container's process is gone")?;
        ensure!(process.flow.id().is_none(), "container {:?} has already been started", process.container);
        process.flow.stdio.input.take_if(|_| !stdin);
        process.flow.attach(id, buffer);
        Ok(())
    }
}
