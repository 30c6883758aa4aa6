//! The benchmark's half on the lab's node, as the other half sees it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Error, Result, ensure};

use crate::job::{Answer, Job, Sample, Subject, Trial};
use crate::node::{FIRECRACKER, WORKLOAD};

const SERVER: &str = "tiffin-bench-node";

#[derive(clap::Args)]
pub struct Baseline {
    /// Compare with this Firecracker binary, and not with QEMU's microvm
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
}

pub struct Node {
    pub peer: Subject,
    server: Child,
    answers: BufReader<ChildStdout>,
}

impl Node {
    /// Copies the programs that the node needs, and starts the one that serves jobs.
    pub fn connect(baseline: &Baseline) -> Result<Self> {
        let lab = std::env::var_os("TIFFIN_LAB").context("TIFFIN_LAB is not set: run this under `hack/lab run`")?;
        let own = std::env::current_exe()?;
        let mut programs = [SERVER, WORKLOAD].map(|name| own.with_file_name(name)).to_vec();
        let links = tempfile::tempdir()?;
        if let Some(firecracker) = &baseline.firecracker {
            programs.push(renamed(firecracker, links.path().join(FIRECRACKER))?);
        }
        let pushed = Command::new(&lab).arg("push").args(programs).status()?;
        ensure!(pushed.success(), "cannot copy the benchmark to the node");

        let mut server =
            Command::new(&lab).args(["node", "--", SERVER]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(server.stdout.take().context("the output is not piped")?);
        let peer = baseline.firecracker.as_ref().map_or(Subject::Qemu, |_| Subject::Firecracker);
        Ok(Self { peer, server, answers })
    }

    pub fn run(&mut self, job: &Job) -> Result<Vec<Sample>> {
        let jobs = self.server.stdin.as_mut().context("the input is not piped")?;
        writeln!(jobs, "{}", serde_json::to_string(job)?).context("the node takes no more jobs")?;
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "{SERVER} has ended");
        serde_json::from_str::<Answer>(&line)?.map_err(Error::msg)
    }

    pub fn repeat(&mut self, subject: Subject, trial: Trial, runs: usize) -> Result<Vec<Sample>> {
        self.run(&Job::Vms { subject, trial, runs }).context(subject.name())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // This closes its input, at which it cleans up and ends.
        let _ = self.server.wait();
    }
}

fn renamed(program: &Path, link: PathBuf) -> Result<PathBuf> {
    let target = program.canonicalize().ok().filter(|path| path.is_file());
    let target = target.with_context(|| format!("--firecracker: {program:?} is not a file"))?;
    std::os::unix::fs::symlink(target, &link)?;
    Ok(link)
}

/// Says what the node is, and warns if its times are not those of hardware.
pub fn describe_node() -> Result<String> {
    let model = tiffin_e2e::node::sh("sed -n 's/^model name.*: //p' /proc/cpuinfo")?;
    let (cpus, model) = (model.lines().count(), model.lines().next().unwrap_or_default());
    let mut description = format!("The node has {cpus} CPUs: {model}.");
    if model.contains("TCG") {
        description += "\nIt is emulated, so only ratios mean anything: hardware takes a fraction of these times.";
    }
    Ok(description)
}
