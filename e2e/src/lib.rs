//! Drives the lab's cluster as a user would: through `kubectl`, and over the network.
//!
//! Run it under `hack/lab run`. Every verb waits for its result, with a deadline that names what it awaited.

mod command;
mod namespace;
pub mod node;
mod pod;
mod sandbox;
mod scenario;
mod snapshot;
mod spec;
mod terminal;
mod ways;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub use crate::command::{Outcome, kubectl, run};
pub use crate::namespace::Namespace;
pub use crate::pod::Pod;
pub use crate::sandbox::{SANDBOXD, has_agent_sandbox};
pub use crate::scenario::{scenario, scenario_alone};
pub use crate::spec::{BUSYBOX, IDLE, PYTHON, Spec, container, shell};
pub use crate::terminal::Terminal;
pub use crate::ways::{check_each, check_together};

/// An emulated node on a busy machine is slow.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Chooses between a test's short form and its long one.
pub fn short_or_long<T>(short: T, long: T) -> T {
    if std::env::var_os("TIFFIN_TEST_ALL").is_some() { long } else { short }
}

/// Repeats `attempt` until it succeeds. The error holds the last failure.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, attempt)
}

pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => {
                ensure!(began.elapsed() < limit, "waited {limit:?} for {what}: {error:#}")
            }
        }
        // Asking takes CPU from the node, so a long wait asks less often.
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(100), Duration::from_secs(2)));
    }
}
