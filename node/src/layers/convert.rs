//! Runs `mkfs.erofs`.

use std::convert::Infallible;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use rustix::process::{Pid, getpriority_process, setpriority_pgrp};
use tokio::process::Command;
use tokio::sync::watch;

/// Its default is a whole extra walk of the tree, to find extended attributes that files share.
const NO_SHARED_ATTRIBUTES: &str = "-x2147483647";
const NICEST: i32 = 19;

pub enum Priority {
    Normal,
    /// Normal from the next ring, so that no pod waits for work that yields to everything.
    LowUntil(watch::Receiver<()>),
}

impl Priority {
    /// A group covers every thread, and the kernel derives the priority for the disk from this one.
    async fn apply(self, group: Pid) -> Infallible {
        if let (Self::LowUntil(mut bell), Ok(normal)) = (self, getpriority_process(None)) {
            // The group may have ended.
            let _ = setpriority_pgrp(Some(group), NICEST);
            let _ = bell.changed().await;
            let _ = setpriority_pgrp(Some(group), normal);
        }
        std::future::pending().await
    }
}

pub async fn convert(source: &Path, image: &Path, priority: Priority) -> Result<()> {
    let began = Instant::now();
    let mut command = Command::new("mkfs.erofs");
    command.args(["--quiet", "--preserve-mtime", NO_SHARED_ATTRIBUTES]).args([image, source]);
    command.env_remove("SOURCE_DATE_EPOCH").stderr(Stdio::piped()).process_group(0);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let child = command.spawn().context("cannot run mkfs.erofs, which the node needs from its erofs-utils package")?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32)).context("mkfs.erofs has no process id")?;
    let output = tokio::select! {
        output = child.wait_with_output() => output?,
        never = priority.apply(group) => match never {},
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "mkfs.erofs failed ({}): {}", output.status, complaint.trim());
    let mebibytes = image.metadata()?.len() >> 20;
    eprintln!("converted {} to {mebibytes} MiB in {:.1?}", source.display(), began.elapsed());
    Ok(())
}
