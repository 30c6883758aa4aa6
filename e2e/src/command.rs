//! Runs the programs that the harness is built on.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::PATIENCE;

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The output without its last newline, if the command succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "exit code {:?}: {}{}", self.code, self.stdout, self.stderr.trim_end());
        Ok(self.stdout.trim_end().into())
    }

    /// What the command has complained of, if it ended with 1.
    pub fn failure(self) -> Result<String> {
        ensure!(self.code == Some(1), "exit code {:?}, not 1: {}{}", self.code, self.stdout, self.stderr.trim_end());
        Ok(self.stderr.trim_end().into())
    }
}

pub fn kubectl(args: &[&str]) -> Result<String> {
    run(bounded("kubectl").args(args), "")?.success().with_context(|| format!("kubectl {}", args.join(" ")))
}

/// A command that is ended when patience runs out.
pub fn bounded(program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", &PATIENCE.as_secs().to_string(), program]);
    command
}

pub fn run(command: &mut Command, input: &str) -> Result<Outcome> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut stdin = child.stdin.take().context("the input is not piped")?;
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    })?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    Ok(Outcome { code: output.status.code(), stdout, stderr })
}
