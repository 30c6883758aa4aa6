//! Starting a lab, and deciding how long it lives.

use std::env;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::unistd::setsid;

use super::boot::START_TIMEOUT;
use super::plan::MAX_NODES;
use super::{Lab, State};
use crate::process::{contained, wait_for};
use crate::{build, cache};

const DEFAULT_MEMORY_GIB: u32 = 12;

#[derive(clap::Args, Default)]
pub struct Shape {
    /// How many nodes [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u8>,
    /// Each node's memory, which costs nothing until it is touched [default: 12]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u32).range(2..))]
    memory: Option<u32>,
}

/// A lab that we started ends when this is dropped or we die, unless it is kept. One that we found is left alone.
pub struct Lease(Option<Child>);

impl Lab {
    /// The running lab, or a new one.
    pub fn ensure(shape: &Shape) -> Result<(Self, Lease)> {
        let _lock = cache::lock("lab")?;
        if let Some(lab) = Self::find()? {
            let fits = shape.nodes.is_none_or(|nodes| nodes == lab.nodes) && shape.memory.is_none();
            ensure!(fits, "a running lab keeps its nodes and their memory: run hack/lab down first");
            return Ok((lab, Lease(None)));
        }
        let (state, nodes) = (State::locate(), shape.nodes.unwrap_or(1));
        state.create(&build::parts()?, nodes)?;
        eprintln!("lab: starting; the logs are in {}", state.logs().display());
        let start = Instant::now();
        let lease = Lease::spawn(&state, nodes, shape.memory.unwrap_or(DEFAULT_MEMORY_GIB))?;
        let lab = Self::running()?;
        lab.nodes().try_for_each(|node| lab.await_boot(node))?;
        lab.nodes().try_for_each(|node| lab.await_services(node))?;
        lab.wait_for("the default service account", || lab.kubectl(&["get", "serviceaccount", "default"]).is_ok())?;
        eprintln!("lab: started in {} s", start.elapsed().as_secs());
        Ok((lab, lease))
    }
}

impl Lease {
    fn spawn(state: &State, nodes: u8, memory_gib: u32) -> Result<Self> {
        let log = File::create(state.log("supervisor"))?;
        let mut command = contained();
        command.arg("--net").arg(env::current_exe()?).args(["supervise", &nodes.to_string(), &memory_gib.to_string()]);
        command.env("TIFFIN_CACHE", cache::root()).current_dir("/");
        command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        let mut child = command.spawn().context("cannot run unshare")?;
        wait_for("the supervisor", START_TIMEOUT, || {
            ensure!(child.try_wait()?.is_none(), state.cause_of_end()?);
            Ok(state.supervisor().is_some())
        })?;
        Ok(Self(Some(child)))
    }

    /// Lets the lab outlive us.
    pub fn keep(mut self) -> Result<()> {
        if let Some(mut pipe) = self.0.take().and_then(|child| child.stdin) {
            ensure!(pipe.write_all(&[0]).is_ok(), "the lab has ended");
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            // Waiting closes the supervisor's input, which ends it.
            let _ = child.wait();
        }
    }
}
