//! The descriptors between the agent and a process: pipes, or a terminal that the process makes itself.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::mount::{MsFlags, mount};
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, fchown, pipe2, read, setsid, ttyname};
use serde::{Deserialize, Serialize};
use tiffin_proto::guest::oci;
use tiffin_proto::{Fd, channel};

const CONSOLE: &str = "/dev/console";
/// More than the kernel buffers for a terminal.
const TERMINAL_CAPACITY: usize = 128 << 10;

nix::ioctl_write_int_bad!(set_controlling_terminal, libc::TIOCSCTTY);
nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, Winsize);

/// What a new process tells the agent. Its socket closes when its program starts.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Terminal { master: Fd, slave: Fd },
    Failed(String),
}

/// The agent's ends, all non-blocking.
#[derive(Default)]
pub struct Stdio {
    pub input: Option<OwnedFd>,
    /// Standard output, then standard error.
    pub outputs: [Option<Source>; 2],
}

/// The process's ends.
pub struct ChildStdio<'a> {
    /// None for a terminal.
    pub pipes: Option<[OwnedFd; 3]>,
    /// Otherwise its input is the guest's own `/dev/null`.
    pub has_input: bool,
    /// A terminal is also to be the container's `/dev/console`.
    pub is_console: bool,
    pub reports: &'a OwnedFd,
}

pub struct Source {
    pub fd: OwnedFd,
    backlog: Option<usize>,
}

impl Stdio {
    pub fn pipes(stdin: bool) -> Result<(Self, [OwnedFd; 3])> {
        let pipe = || pipe2(OFlag::O_CLOEXEC).context("cannot make a pipe");
        let (child_input, input) = match stdin {
            true => pipe().map(|(reader, writer)| (reader, Some(writer)))?,
            false => (File::open("/dev/null")?.into(), None),
        };
        let ((stdout, child_stdout), (stderr, child_stderr)) = (pipe()?, pipe()?);
        let outputs = [Some(Source::new(stdout)?), Some(Source::new(stderr)?)];
        Ok((Self { input: input.map(non_blocking).transpose()?, outputs }, [child_input, child_stdout, child_stderr]))
    }

    /// For a terminal or a socket, which carries both directions.
    pub fn duplex(fd: BorrowedFd, stdin: bool) -> Result<Self> {
        let input = stdin.then(|| fd.try_clone_to_owned()).transpose()?;
        Ok(Self { input, outputs: [Some(Source::new(fd.try_clone_to_owned()?)?), None] })
    }

    /// Does nothing to pipes.
    pub fn resize(&self, rows: u16, columns: u16) {
        if let Some(Source { fd, .. }) = &self.outputs[0] {
            // SAFETY: the call reads one `winsize`, which outlives it.
            let _ = unsafe { set_window_size(fd.as_raw_fd(), &window(rows, columns)) };
        }
    }
}

impl ChildStdio<'_> {
    /// Makes these the standard streams of a new session, and closes all that is the agent's.
    pub fn connect(mut self, process: &oci::Process) -> Result<()> {
        setsid()?;
        let (streams, foreign) = match self.pipes.take() {
            Some(pipes) => (pipes, usize::from(!self.has_input)),
            None => (self.open_terminal(process).context("cannot open a terminal")?, 0),
        };
        if let uid @ 1.. = process.user().uid() {
            // So that the user can open /dev/stdout and its like.
            streams[foreign..].iter().try_for_each(|stream| fchown(stream, Some(uid.into()), None))?;
        }
        let [input, output, error] = streams;
        dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(error))?;
        // Or a command or working directory under /proc/self/fd would lead out of the container.
        let kept = self.reports.as_raw_fd();
        // SAFETY: what owns the other descriptors is never used or dropped again, since the caller execs or exits.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
            libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        }
        Ok(())
    }

    /// It comes from the container's own `/dev/pts`.
    fn open_terminal(&self, process: &oci::Process) -> Result<[OwnedFd; 3]> {
        let size = process.console_size().map(|size| window(size.height() as u16, size.width() as u16));
        let OpenptyResult { master, slave } = openpty(&size, None)?;
        // SAFETY: the call takes a plain number.
        unsafe { set_controlling_terminal(slave.as_raw_fd(), 0) }?;
        if self.is_console {
            File::create(CONSOLE)?;
            mount(Some(&ttyname(&slave)?), CONSOLE, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        }
        let streams = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
        channel::send(self.reports.as_fd(), &Report::Terminal { master: Fd::new(master), slave: Fd::new(slave) })?;
        Ok(streams)
    }
}

impl Source {
    fn new(fd: OwnedFd) -> Result<Self> {
        Ok(Self { fd: non_blocking(fd)?, backlog: None })
    }

    /// Whether it may still hold something that was written before this was first asked.
    pub fn has_backlog(&mut self) -> bool {
        let capacity = || fcntl(&self.fd, FcntlArg::F_GETPIPE_SZ).map_or(TERMINAL_CAPACITY, |bytes| bytes as usize);
        *self.backlog.get_or_insert_with(capacity) > 0
    }

    /// Gives nothing if it is empty for now, and None at its end.
    pub fn read<'a>(&mut self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = match read(&self.fd, buffer) {
            Err(Errno::EAGAIN) => 0,
            // A terminal ends in an error.
            Ok(0) | Err(_) => return None,
            Ok(length) => length,
        };
        self.backlog = self.backlog.map(|backlog| if length == 0 { 0 } else { backlog.saturating_sub(length) });
        Some(&buffer[..length])
    }

    /// Throws away what it holds now, and does not chase a writer.
    pub fn discard(&mut self, buffer: &mut [u8]) {
        while self.has_backlog() && self.read(buffer).is_some() {}
        self.backlog = None;
    }
}

fn non_blocking(fd: OwnedFd) -> Result<OwnedFd> {
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(fd)
}

fn window(rows: u16, columns: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}
