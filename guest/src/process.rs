//! A process of a container, from its launch to the report of its exit.

mod connection;
mod flow;
pub mod spawn;
mod stdio;
mod table;

use std::convert::Infallible;
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;
use tiffin_proto::channel;
use tiffin_proto::guest::{Answer, Control, Event, Exit, Output, oci};

use self::flow::Flow;
use self::spawn::{Child, Place, spawn};
pub use self::stdio::ChildStdio;
use self::stdio::{Report, Stdio};
pub use self::table::Processes;
use crate::host::Host;

/// How long the exit waits for children that still write, such as a `tee`. A daemon would hold it up for ever.
const GRACE: Duration = Duration::from_secs(2);

pub struct Process {
    pid: Pid,
    pub container: String,
    is_init: bool,
    wants_stdin: bool,
    /// Open until the program runs.
    reports: Option<OwnedFd>,
    /// The process's side of its terminal, which would hang up if the process closed its streams.
    terminal: Option<OwnedFd>,
    flow: Flow,
    exit: Option<Exit>,
    grace: Grace,
}

enum Grace {
    Unused,
    Running(TimerFd),
    Over,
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
            let stdio = ChildStdio { pipes, has_input: stdin, is_console: is_init, reports: &child_reports };
            let Err(error) = leave_agent(spec).and_then(|()| enter(stdio));
            let _ = channel::send(child_reports.as_fd(), &Report::Failed(format!("{error:#}")));
        })?;
        let process = Self {
            pid: child.pid,
            container: container.into(),
            is_init,
            wants_stdin: stdin,
            reports: Some(reports),
            terminal: None,
            flow: Flow::new(id, stdio.unwrap_or_default()),
            exit: None,
            grace: Grace::Unused,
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
                Report::Terminal { master, slave } => {
                    self.flow.stdio = Stdio::duplex(master.as_fd(), self.wants_stdin)?;
                    self.terminal = Some(slave.into_inner()?);
                    self.reports = Some(reports);
                }
            },
        }
        Ok(())
    }

    pub fn exited(&mut self, exit: Exit) {
        self.exit = Some(exit);
        self.flow.stdio.input = None;
    }

    /// What ends the present stage: the launch, or the grace.
    fn awaited(&self) -> Option<BorrowedFd<'_>> {
        match &self.grace {
            Grace::Running(timer) => Some(timer.as_fd()),
            Grace::Unused | Grace::Over => self.reports.as_ref().map(AsFd::as_fd),
        }
    }

    fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flow = self.flow.interests().filter(|_| self.reports.is_none());
        flow.chain(self.awaited().map(|fd| PollFd::new(fd, PollFlags::POLLIN)))
    }

    fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        let is_due = self.awaited().is_some_and(|fd| ready.contains(&fd.as_raw_fd()));
        if self.reports.is_none() {
            if is_due {
                self.grace = Grace::Over;
            }
            self.flow.pump(ready, buffer, host);
        } else if is_due {
            let launched = self.take_report();
            if let Some(id) = self.flow.id().filter(|_| self.reports.is_none()) {
                if launched.is_err() {
                    self.flow.detach();
                }
                host.answer(id, launched.map(|()| Answer::Nothing));
            }
        }
    }

    fn control(&mut self, control: Control) {
        let (target, number) = match control {
            Control::Signal(number) => (self.pid, number),
            Control::KillGroup => (Pid::from_raw(-self.pid.as_raw()), libc::SIGKILL),
            control => return self.flow.control(control),
        };
        if number == libc::SIGKILL {
            self.grace = Grace::Over;
        }
        if self.exit.is_none() || target != self.pid {
            let _ = signal(target, number);
        }
    }

    /// Reports an exit once the output before it has gone, and says whether nothing is left to do.
    fn finish(&mut self, buffer: &mut [u8], host: &mut Host) -> bool {
        let Some(exit) = self.exit.filter(|_| self.reports.is_none()) else { return false };
        if self.terminal.take().is_some() {
            // A terminal ends with its session's leader.
            self.grace = Grace::Over;
        }
        if let Some(id) = self.flow.id() {
            if !self.flow.drain(buffer, host) || self.flow.has_output() && self.grace.lasts() {
                return false;
            }
            host.send(id, Event::Output(Output::Exit(exit)));
            self.flow.detach();
            self.grace = Grace::Over;
        }
        !self.flow.has_output()
    }
}

impl Grace {
    /// The first call starts it.
    fn lasts(&mut self) -> bool {
        if let Self::Unused = self {
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).and_then(|timer| {
                timer.set(Expiration::OneShot(GRACE.into()), TimerSetTimeFlags::empty()).map(|()| timer)
            });
            *self = timer.map_or(Self::Over, Self::Running);
        }
        matches!(self, Self::Running(_))
    }
}

/// Sheds what a child has from the agent and must not keep.
fn leave_agent(spec: &oci::Process) -> Result<()> {
    // The container's processes can see this one, which still has the agent's descriptors.
    prctl::set_dumpable(false)?;
    SigSet::empty().thread_set_mask()?;
    // SAFETY: no handler is installed.
    unsafe { signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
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
