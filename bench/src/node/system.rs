//! Runs programs on the node, and changes its settings for a while.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const PATIENCE: Duration = Duration::from_secs(300);

pub fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", complaint.trim());
    Ok(())
}

/// Asks again until `attempt` gives a value. The waits add at most 1 ms or 1% to the time that takes.
pub async fn poll<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt().await? {
            return Ok(value);
        }
        ensure!(began.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        tokio::time::sleep((began.elapsed() / 100).max(Duration::from_millis(1))).await;
    }
}

/// A change that is undone when this is dropped, and also if this process is killed.
pub struct Temporary(Child);

impl Temporary {
    /// Both are shell scripts.
    pub fn change(change: &str, undo: &str) -> Result<Self> {
        // It waits for the end of its input, outside the process group that a kill would hit.
        let guard = Command::new("sh")
            .args(["-c", &format!("read -r _; {undo}")])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map(Self)?;
        run(Command::new("sh").args(["-ec", change])).map(|()| guard)
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_lasts_until_it_is_dropped_or_fails() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("changed");
        let (change, undo) = (format!("touch {file:?}"), format!("rm {file:?}"));
        let temporary = Temporary::change(&change, &undo).unwrap();
        assert!(file.exists());
        drop(temporary);
        assert!(!file.exists());
        assert!(Temporary::change(&format!("{change}; false"), &undo).is_err());
        assert!(!file.exists());
    }
}
