//! Every process that the agent started, for as long as it runs or its output is open.

use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};
use nix::poll::PollFd;
use nix::unistd::Pid;
use tiffin_proto::guest::Control;

use super::{Process, Session};
use crate::host::Host;

#[derive(Default)]
pub struct Processes(Vec<Process>);

impl Processes {
    pub fn add(&mut self, process: Process) {
        self.0.push(process);
    }

    pub fn running(&mut self, pid: Pid) -> Option<&mut Process> {
        self.0.iter_mut().find(|process| process.pid == pid && process.exit.is_none())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.iter().flat_map(Process::interests)
    }

    pub fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        self.0.iter_mut().for_each(|process| process.pump(ready, buffer, host));
    }

    /// Reports the exits that are due, and forgets the processes that are over.
    pub fn finish(&mut self, buffer: &mut [u8], host: &mut Host) {
        self.0.retain_mut(|process| !process.finish(buffer, host));
    }

    pub fn control(&mut self, id: u64, control: Control) {
        let has_id = |process: &&mut Process| process.session.as_ref().is_some_and(|session| session.id == id);
        if let Some(process) = self.0.iter_mut().find(has_id) {
            process.control(control);
        }
    }

    /// The connection has ended. A container keeps its input open for whoever adopts it.
    pub fn detach_all(&mut self) {
        for process in &mut self.0 {
            process.session = None;
            process.stdio.input.take_if(|_| !process.is_init);
        }
    }

    /// Gives an inherited container a new session. What it has written so far belongs in its source's log.
    pub fn attach(&mut self, pid: Pid, id: u64, stdin: bool, buffer: &mut [u8]) -> Result<()> {
        let process = self.running(pid).context("the container's process is gone")?;
        ensure!(process.session.is_none(), "container {:?} has already been started", process.container);
        process.stdio.outputs.iter_mut().flatten().for_each(|source| source.discard(buffer));
        process.stdio.input.take_if(|_| !stdin);
        process.session = Some(Session::new(id));
        Ok(())
    }
}
