//! A program on a terminal, as a person would use it.

use std::io::{Read, Write};
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, open};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;

use crate::command::run;

/// Dropping it hangs the program up.
pub struct Terminal {
    master: PtyMaster,
    path: String,
    program: Child,
}

impl Terminal {
    /// The program has to end by itself in time, since nothing here has a deadline.
    pub fn run(command: &Command, rows: u16, columns: u16) -> Result<Self> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        let path = grantpt(&master).and_then(|()| unlockpt(&master)).and_then(|()| ptsname_r(&master))?;
        let slave = open(&*path, OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty())?;
        resize(&path, rows, columns)?;
        let mut session = Command::new("setsid");
        session.arg("--ctty").arg(command.get_program()).args(command.get_args());
        let program = session.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave).spawn()?;
        Ok(Self { master, path, program })
    }

    /// Types `keys`, and reads up to `answer`.
    pub fn converse(&mut self, keys: &str, answer: &str) -> Result<()> {
        self.master.write_all(keys.as_bytes())?;
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(answer.as_bytes()) {
            let read = self.master.read_exact(&mut byte);
            ensure!(read.is_ok(), "waited in vain for {answer:?} after {:?}", String::from_utf8_lossy(&shown));
            shown.extend(byte);
        }
        Ok(())
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        resize(&self.path, rows, columns)
    }

    /// Waits for the exit code.
    pub fn finish(mut self) -> Result<Option<i32>> {
        Ok(self.program.wait()?.code())
    }
}

fn resize(path: &str, rows: u16, columns: u16) -> Result<()> {
    let size = ["rows", &rows.to_string(), "columns", &columns.to_string()];
    run(Command::new("stty").args(["--file", path]).args(size), "")?.success().map(drop).context("cannot resize")
}
