//! What the benchmark asks of the node, and what comes back. Each is one line of JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The first process of a pod or a VM that only waits.
pub const IDLE: [&str; 3] = ["sh", "-c", "trap exit TERM; sleep 86400 & wait"];

/// The note with the disk space that a snapshot took.
pub const STORED: &str = "stored (MiB)";

#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Repeats a trial below the kubelet, each time with new VMs.
    Vms { subject: Subject, trial: Trial, runs: usize },
    /// Starts pods through the CRI, under tiffin and runc in turn, and answers in that order.
    StartPods { runs: usize },
    /// Runs a command through the CRI in each of these containers in turn, and answers in that order.
    Exec { containers: [String; 2], runs: usize },
    /// Makes CRI calls about these containers, through the proxy and directly in turn. Each run answers with the times
    /// of the whole mix in that order, and then with those of its queries.
    Proxy { containers: [String; 2], runs: usize },
    /// Notes the node's memory use, for the next `Footprints`.
    MarkMemory,
    /// The memory of the clones made since the mark, each given by its processes.
    Footprints(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    Tiffin,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Trial {
    /// The source's longest stall in the last of its forks, with `mib` written before each.
    Pause { mib: usize, forks: usize },
    /// From the request until a command has finished in every clone.
    Fork { mib: usize, clones: usize },
    /// The memory of idle clones, one sample for each.
    Density { clones: usize },
    /// From the request until a command has finished in every new VM.
    Start { vms: usize },
    /// Two samples: the task in a new VM, and then in a clone of that.
    Work(Task),
    /// From the request until a command has finished in the VM that replaces one which has rewritten `mib`.
    Reset { mib: usize, from: Kept },
    /// From the request until a command has finished, with nothing in the page cache.
    Restore { mib: usize },
    /// From the request for a second snapshot until it is durable and a command has finished in the source.
    Snapshot { mib: usize, changed: usize },
}

/// What tiffin's node still has of a snapshot. A peer has only one form.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kept {
    /// The frozen state, as for a while after the pod's last snapshot.
    State,
    /// The pages that an earlier restore has read.
    Files,
    /// Only what is in the store.
    Chunks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    Compute,
    Numpy,
    Untar,
    Tcp,
}

pub type Answer = Result<Vec<Sample>, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// Milliseconds or MiB.
    pub value: f64,
    /// Figures that explain the value, by names that hold their units.
    pub notes: BTreeMap<String, f64>,
}

impl Sample {
    pub fn new(value: f64) -> Self {
        Self { value, notes: BTreeMap::new() }
    }

    pub fn time(time: Duration) -> Self {
        Self::new(milliseconds(time))
    }

    pub fn note(mut self, name: &str, value: f64) -> Self {
        self.notes.insert(name.into(), value);
        self
    }

    pub fn note_time(self, name: &str, time: Duration) -> Self {
        self.note(&format!("{name} (ms)"), milliseconds(time))
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Subject {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tiffin => "tiffin",
            Self::Firecracker => "Firecracker",
            Self::Qemu => "QEMU microvm",
        }
    }
}
