//! Runs a program as a Deployment would: again when it ends, and anew when it is replaced.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::process::wait_for;

const RESTART_DELAY: Duration = Duration::from_secs(1);

/// The program need not exist yet.
pub fn keep(program: &Path) -> Result<()> {
    let version = || fs::metadata(program).and_then(|file| file.modified()).ok();
    loop {
        wait_for("the program", Duration::MAX, || Ok(version().is_some()))?;
        let started = version();
        let mut child = Command::new(program).spawn().with_context(|| format!("cannot run {}", program.display()))?;
        wait_for("its end", Duration::MAX, || Ok(version() != started || child.try_wait()?.is_some()))?;
        child.kill()?;
        eprintln!("lab: starting {} again ({})", program.display(), child.wait()?);
        thread::sleep(RESTART_DELAY);
    }
}
