//! A process of a container, and the flow of its input, output and exit.

pub mod spawn;
mod stdio;
mod table;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::{fs, mem};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::SigSet;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::unistd::{Pid, write};
use tiffin_proto::channel;
use tiffin_proto::guest::{Answer, Control, Event, Exit, MAX_CHUNK, Output, WINDOW, cost, oci};

use self::spawn::{Child, Place, spawn};
pub use self::stdio::ChildStdio;
use self::stdio::{Report, Source, Stdio};
pub use self::table::Processes;
use crate::host::Host;

pub struct Process {
    pid: Pid,
    pub container: String,
    is_init: bool,
    wants_stdin: bool,
    /// Open until the program runs.
    reports: Option<OwnedFd>,
    stdio: Stdio,
    /// Without one the output is discarded, so that a writer neither blocks nor dies.
    session: Option<Session>,
    exit: Option<Exit>,
}

/// The host's interest in a process.
struct Session {
    id: u64,
    output_credit: usize,
    /// Chunks of input, with how much of the first has been written.
    input: VecDeque<Vec<u8>>,
    written: usize,
    input_closed: bool,
    /// The cost of input that has been written and not yet credited.
    consumed: usize,
}

impl Session {
    fn new(id: u64) -> Self {
        Self { id, output_credit: WINDOW, input: VecDeque::new(), written: 0, input_closed: false, consumed: 0 }
    }
}

impl Process {
    /// Runs `enter` in a new process. Its failure becomes the answer to request `id`.
    pub fn launch(
        id: u64,
        container: &str,
        place: Place,
        spec: &oci::Process,
        stdin: bool,
        enter: impl FnOnce(ChildStdio) -> Result<Infallible>,
    ) -> Result<(Child, Self)> {
        let (stdio, pipes) = (spec.terminal() != Some(true)).then(|| Stdio::pipes(stdin)).transpose()?.unzip();
        let (reports, child_reports) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let is_init = !place.namespaces.is_empty();
        let child = spawn(place, || {
            let Err(error) = leave_agent(spec).and_then(|()| enter(ChildStdio { pipes, reports: &child_reports }));
            let _ = channel::send(child_reports.as_fd(), &Report::Failed(format!("{error:#}")));
        })?;
        let process = Self {
            pid: child.pid,
            container: container.into(),
            is_init,
            wants_stdin: stdin,
            reports: Some(reports),
            stdio: stdio.unwrap_or_default(),
            session: Some(Session::new(id)),
            exit: None,
        };
        Ok((child, process))
    }

    pub fn await_launch(&mut self) -> Result<()> {
        while self.reports.is_some() {
            self.take_report()?;
        }
        Ok(())
    }

    fn take_report(&mut self) -> Result<()> {
        let Some(reports) = self.reports.take() else { return Ok(()) };
        match channel::receive(reports.as_fd()) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            report => match report? {
                Report::Failed(sentence) => bail!(sentence),
                Report::Terminal(master) => {
                    self.stdio = Stdio::terminal(master.into_inner()?, self.wants_stdin)?;
                    self.reports = Some(reports);
                }
            },
        }
        Ok(())
    }

    pub fn exited(&mut self, exit: Exit) {
        self.exit = Some(exit);
        self.stdio.input = None;
    }

    fn may_read(&self) -> bool {
        let has_credit = |session: &Session| session.output_credit >= MAX_CHUNK + cost(&[]);
        self.reports.is_none() && self.session.as_ref().is_none_or(has_credit)
    }

    fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let outputs = self.stdio.outputs.iter().flatten().map(|source| &source.fd).filter(|_| self.may_read());
        let has_input = self.session.as_ref().is_some_and(|session| !session.input.is_empty());
        let input = self.stdio.input.iter().filter(move |_| has_input);
        let readable = self.reports.iter().chain(outputs).map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN));
        readable.chain(input.map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLOUT)))
    }

    fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        let is_ready = |fd: &OwnedFd| ready.contains(&fd.as_raw_fd());
        if self.reports.as_ref().is_some_and(is_ready) {
            let launched = self.take_report();
            if let Some(session) = self.session.as_ref().filter(|_| self.reports.is_none()) {
                let id = session.id;
                self.session.take_if(|_| launched.is_err());
                host.answer(id, launched.map(|()| Answer::Nothing));
            }
        }
        if self.stdio.input.as_ref().is_some_and(is_ready) {
            self.feed(host);
        }
        for index in 0..self.stdio.outputs.len() {
            if self.may_read() && self.stdio.outputs[index].as_ref().is_some_and(|source| is_ready(&source.fd)) {
                self.forward(index, buffer, host);
            }
        }
    }

    fn forward(&mut self, index: usize, buffer: &mut [u8], host: &mut Host) {
        let Some(chunk) = self.stdio.outputs[index].as_mut().and_then(|source| source.read(buffer)) else {
            self.stdio.outputs[index] = None;
            return;
        };
        if let Some(session) = self.session.as_mut().filter(|_| !chunk.is_empty()) {
            session.output_credit -= cost(chunk);
            host.send(session.id, Event::Output([Output::Stdout, Output::Stderr][index](chunk.to_vec())));
        }
    }

    fn feed(&mut self, host: &mut Host) {
        let (Some(session), Some(input)) = (&mut self.session, &self.stdio.input) else { return };
        while let Some(chunk) = session.input.front() {
            match write(input, &chunk[session.written..]) {
                Ok(length) => session.written += length,
                Err(Errno::EAGAIN) => break,
                // Nobody reads it any more.
                Err(_) => session.written = chunk.len(),
            }
            if session.written == chunk.len() {
                session.consumed += cost(chunk);
                session.written = 0;
                session.input.pop_front();
            }
        }
        if session.consumed >= WINDOW / 2 {
            host.send(session.id, Event::Credit(mem::take(&mut session.consumed)));
        }
        self.stdio.input.take_if(|_| session.input_closed && session.input.is_empty());
    }

    fn control(&mut self, control: Control) {
        let Some(session) = &mut self.session else { return };
        match control {
            Control::Stdin(chunk) => session.input.push_back(chunk),
            Control::CloseStdin => {
                session.input_closed = true;
                self.stdio.input.take_if(|_| session.input.is_empty());
            }
            Control::Credit(credit) => session.output_credit += credit,
            Control::Resize { rows, columns } => self.stdio.resize(rows, columns),
            Control::Signal(number) if self.exit.is_none() => drop(signal(self.pid, number)),
            Control::Signal(_) => {}
            Control::Detach => (self.session, self.stdio.input) = (None, None),
        }
    }

    /// Reports an exit once the output before it has gone, and says whether nothing is left to do.
    /// A child that keeps the output open delays the exit by at most one pipe's worth.
    fn finish(&mut self, buffer: &mut [u8], host: &mut Host) -> bool {
        let Some(exit) = self.exit.filter(|_| self.reports.is_none()) else { return false };
        if let Some(id) = self.session.as_ref().map(|session| session.id) {
            for index in 0..self.stdio.outputs.len() {
                while self.stdio.outputs[index].as_mut().is_some_and(Source::has_backlog) {
                    if !self.may_read() {
                        return false;
                    }
                    self.forward(index, buffer, host);
                }
            }
            host.send(id, Event::Output(Output::Exit(exit)));
            self.session = None;
        }
        self.stdio.outputs.iter().all(Option::is_none)
    }
}

/// Sheds what a child has from the agent and must not keep.
fn leave_agent(spec: &oci::Process) -> Result<()> {
    SigSet::empty().thread_set_mask()?;
    if let Some(score) = spec.oom_score_adj() {
        fs::write("/proc/self/oom_score_adj", score.to_string()).context("cannot set the OOM score")?;
    }
    Ok(())
}

/// Real-time signals have no names, hence the number. It is no error if the process has just gone.
pub fn signal(pid: Pid, number: i32) -> Result<()> {
    // SAFETY: the call takes plain numbers.
    match Errno::result(unsafe { libc::kill(pid.as_raw(), number) }) {
        Ok(_) | Err(Errno::ESRCH) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot send signal {number}")),
    }
}

/// A child that has ended, and its status as a shell reports it.
pub fn reap() -> Option<(Pid, u8)> {
    let mut status = 0;
    // SAFETY: the call writes one `int`, which outlives it.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let code = if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) };
    (pid > 0).then_some((Pid::from_raw(pid), code as u8))
}
