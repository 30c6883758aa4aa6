//! What is measured, how often, and what ratio it should reach.

use anyhow::{Result, ensure};

use crate::job::{Job, Kept, STORED, Sample, Subject, Task, Trial};
use crate::remote::Node;
use crate::report::{Measured, Outcome};
use crate::{pods, sandboxes};

pub struct Case {
    pub row: &'static str,
    pub label: &'static str,
    pub target: f64,
    pub runs: usize,
    work: Work,
}

enum Work {
    Vms(Trial),
    PauseAgain {
        mib: usize,
    },
    /// Each clone is a run.
    Density,
    PodFork {
        mib: usize,
    },
    Claim {
        command: &'static str,
    },
    Resume {
        mib: usize,
    },
    Exec,
    Proxy,
    PodStart,
}

/// A snapshot may store a quarter more than has changed.
const STORAGE_TARGET: f64 = 0.8;

/// `pod-start` is last, since it stops the kubelet.
const CASES: [Case; 26] = [
    case("pause", "8 MiB", 2.0, 3, Work::Vms(Trial::Pause { mib: 8, forks: 1 })),
    case("pause", "64 MiB", 20.0, 3, Work::Vms(Trial::Pause { mib: 64, forks: 1 })),
    case("pause", "512 MiB", 100.0, 2, Work::Vms(Trial::Pause { mib: 512, forks: 1 })),
    case("pause-again", "512 MiB", 20.0, 1, Work::PauseAgain { mib: 512 }),
    case("fork", "8 MiB", 2.0, 3, Work::Vms(Trial::Fork { mib: 8, clones: 1 })),
    case("fork", "512 MiB", 10.0, 2, Work::Vms(Trial::Fork { mib: 512, clones: 1 })),
    case("fanout", "100 clones", 3.0, 1, Work::Vms(Trial::Fork { mib: 8, clones: 100 })),
    case("start", "1 VM", 6.0, 5, Work::Vms(Trial::Start { vms: 1 })),
    case("start", "20 VMs", 3.0, 1, Work::Vms(Trial::Start { vms: 20 })),
    case("work", "compute", 1.0, 2, Work::Vms(Trial::Work(Task::Compute))),
    case("work", "numpy", 1.0, 2, Work::Vms(Trial::Work(Task::Numpy))),
    case("work", "untar", 1.0, 1, Work::Vms(Trial::Work(Task::Untar))),
    case("work", "tcp", 1.0, 2, Work::Vms(Trial::Work(Task::Tcp))),
    case("reset", "frozen", 3.0, 3, Work::Vms(Trial::Reset { mib: 64, from: Kept::State })),
    case("reset", "stored", 3.0, 3, Work::Vms(Trial::Reset { mib: 64, from: Kept::Files })),
    case("restore", "512 MiB", 2.0, 2, Work::Vms(Trial::Restore { mib: 512 })),
    case("snapshot", "64 MiB", 1.0, 2, Work::Vms(Trial::Snapshot { mib: 896, changed: 64 })),
    case("density", "idle", 2.0, 8, Work::Density),
    case("pod-fork", "8 MiB", 1.0, 3, Work::PodFork { mib: 8 }),
    case("pod-fork", "512 MiB", 1.0, 3, Work::PodFork { mib: 512 }),
    case("claim", "loaded", 2.0, 3, Work::Claim { command: sandboxes::ASK_INTERPRETER }),
    case("claim", "import", 2.0, 3, Work::Claim { command: sandboxes::IMPORT }),
    case("resume", "512 MiB", 1.0, 3, Work::Resume { mib: 512 }),
    case("exec", "true", 2.0, 20, Work::Exec),
    case("cri-proxy", "mix", 0.87, 40, Work::Proxy),
    case("pod-start", "busybox", 1.5, 5, Work::PodStart),
];

const fn case(row: &'static str, label: &'static str, target: f64, runs: usize, work: Work) -> Case {
    Case { row, label, target, runs, work }
}

/// A name is a row, such as `pause`, or one case of it, such as `pause:512`. No name means all.
pub fn select(names: &[String]) -> Result<Vec<Case>> {
    for name in names {
        ensure!(
            CASES.iter().any(|case| case.is_called(name)),
            "{name:?} is no row or case; there are {}",
            CASES.map(|case| case.full_name()).join(", ")
        );
    }
    let chosen = |case: &Case| names.is_empty() || names.iter().any(|name| case.is_called(name));
    Ok(CASES.into_iter().filter(chosen).collect())
}

impl Case {
    pub fn full_name(&self) -> String {
        format!("{}:{}", self.row, self.label.split(' ').next().unwrap_or_default())
    }

    fn is_called(&self, name: &str) -> bool {
        [self.row, &self.full_name()].iter().any(|own| own.eq_ignore_ascii_case(name.trim()))
    }

    /// A case has one outcome, or two.
    pub fn run(&self, node: &mut Node) -> Result<Vec<Outcome>> {
        let measured = self.measure(node)?;
        let ([first, second], label, target) = match self.work {
            Work::Vms(Trial::Work(_)) => (measured.split(), &*format!("{}, forked", self.label), self.target),
            Work::Proxy => (measured.split(), "its queries", self.target),
            Work::Vms(Trial::Snapshot { changed, .. }) => {
                let stored = stored(&measured.tiffin, changed);
                ([measured, stored], "bytes stored", STORAGE_TARGET)
            }
            _ => return Ok(vec![measured.judge(self.row, self.label, self.target)?]),
        };
        Ok(vec![first.judge(self.row, self.label, self.target)?, second.judge(self.row, label, target)?])
    }

    fn measure(&self, node: &mut Node) -> Result<Measured> {
        match self.work {
            Work::Vms(trial) => compare(node, trial, self.runs),
            Work::PauseAgain { mib } => Ok(Measured {
                unit: "ms",
                tiffin: node.repeat(Subject::Tiffin, Trial::Pause { mib, forks: 10 }, self.runs)?,
                // A peer's tenth snapshot copies as much as its second, and the rewrites between take minutes.
                peer: node.repeat(node.peer, Trial::Pause { mib, forks: 2 }, self.runs)?,
                peer_name: node.peer.name(),
            }),
            Work::Density => pods::density(node, self.runs),
            Work::PodFork { mib } => pods::fork(mib, self.runs),
            Work::Claim { command } => sandboxes::claim(command, self.runs),
            Work::Resume { mib } => sandboxes::resume(mib, self.runs),
            Work::Exec => {
                let samples = pods::with_idle_pods(node, |containers| Job::Exec { containers, runs: self.runs })?;
                Ok(Measured::in_turn("runc", &samples))
            }
            Work::Proxy => {
                let samples = pods::with_idle_pods(node, |containers| Job::Proxy { containers, runs: self.runs })?;
                Ok(Measured::in_turn("containerd", &samples))
            }
            Work::PodStart => Ok(Measured::in_turn("runc", &node.run(&Job::StartPods { runs: self.runs })?)),
        }
    }
}

/// Times a trial with tiffin, then with the peer.
pub fn compare(node: &mut Node, trial: Trial, runs: usize) -> Result<Measured> {
    Ok(Measured {
        unit: "ms",
        tiffin: node.repeat(Subject::Tiffin, trial, runs)?,
        peer: node.repeat(node.peer, trial, runs)?,
        peer_name: node.peer.name(),
    })
}

fn stored(snapshots: &[Sample], changed_mib: usize) -> Measured {
    let tiffin = snapshots.iter().filter_map(|sample| sample.notes.get(STORED).copied()).map(Sample::new).collect();
    Measured { unit: "MiB", tiffin, peer: vec![Sample::new(changed_mib as f64)], peer_name: "what has changed" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(names: &[&str]) -> Result<Vec<String>> {
        let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
        Ok(select(&names)?.iter().map(Case::full_name).collect())
    }

    #[test]
    fn a_name_selects_a_row_or_a_case() {
        assert_eq!(selected(&[" Fork", "pause:8"]).unwrap(), ["pause:8", "fork:8", "fork:512"]);
        assert_eq!(selected(&[]).unwrap().len(), CASES.len());
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_known_ones() {
        let error = selected(&["fork", "thousand"]).unwrap_err().to_string();
        assert!(error.contains("\"thousand\"") && error.contains("pod-start"), "{error}");
    }
}
