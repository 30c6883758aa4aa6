//! Running other programs, and waiting for things.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::{prctl, signal::Signal};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const LINES_OF_EVIDENCE: usize = 30;

/// A [`Command`] from a program and arguments of mixed types.
macro_rules! cmd {
    ($program:expr $(, $arg:expr)* $(,)?) => {
        &mut {
            #[allow(unused_mut)]
            let mut command = std::process::Command::new(&$program);
            $(command.arg(&$arg);)*
            command
        }
    };
}
pub(crate) use cmd;

/// Ways to run a command to its end. The child dies with us, and a failure is an error that names it.
pub trait Run {
    /// Returns the standard output. The standard error is shown only if the command fails.
    fn read(&mut self) -> Result<String>;

    /// Shows output only if the command fails.
    fn quietly(&mut self) -> Result<()> {
        self.read().map(drop)
    }

    /// Lets the output through.
    fn loudly(&mut self) -> Result<()>;

    /// Has the kernel kill the child when the thread that spawns it ends.
    fn tethered(&mut self) -> &mut Self;
}

impl Run for Command {
    fn read(&mut self) -> Result<String> {
        let output = self.tethered().stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {:?}", self.get_program()))?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self:?} failed ({}):\n{}", output.status, tail(&(stdout + &stderr)));
        Ok(stdout)
    }

    fn loudly(&mut self) -> Result<()> {
        let status = self.tethered().status().with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(status.success(), "{:?} failed ({status})", self.get_program());
        Ok(())
    }

    fn tethered(&mut self) -> &mut Self {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { self.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) }
    }
}

/// A command in new mount and PID namespaces, so that its mounts and its descendants end with it.
pub fn contained() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
}

/// The status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

pub fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(LINES_OF_EVIDENCE)..].join("\n")
}

pub fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Polls until `ready` says yes or fails.
pub fn wait_for(what: &str, limit: Duration, mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !ready().with_context(|| format!("while waiting for {what}"))? {
        if start.elapsed() > limit {
            bail!("waited {limit:?} in vain for {what}");
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Repeats `attempt` until it succeeds. The error holds the last failure.
pub fn retry<T>(what: &str, limit: Duration, attempt: impl Fn() -> Result<T>) -> Result<()> {
    wait_for(what, limit, || Ok(attempt().is_ok())).or_else(|late| attempt().map(drop).context(late))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_carries_what_the_command_said() {
        let error = cmd!("sh", "-c", "echo $((6 * 7)) >&2; exit 3").quietly().unwrap_err().to_string();
        assert!(error.contains("exit status: 3") && error.ends_with("42"), "{error}");
    }

    #[test]
    fn a_timeout_names_what_it_awaited() {
        let error = wait_for("Godot", Duration::ZERO, || Ok(false)).unwrap_err();
        assert!(error.to_string().contains("Godot"));
    }
}
