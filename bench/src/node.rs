//! The benchmark's half that runs on the node, as root.

mod cri;
mod memory;
mod monitor;
mod proxy;
mod snapshots;
mod stall;
mod system;
mod tasks;
mod trials;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result};
use tiffin_proto::monitor::Template;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use self::memory::Usage;
use self::monitor::{Firecracker, Peer, Qemu, Tiffin};
use crate::job::{Answer, Job, Sample, Subject};

/// The names of programs that are copied to the node.
pub const FIRECRACKER: &str = "tiffin-bench-firecracker";
pub const WORKLOAD: &str = "tiffin-bench-workload";

const RUN_DEADLINE: Duration = Duration::from_secs(900);

/// Answers the jobs on standard input, until that ends.
pub async fn serve() -> Result<()> {
    memory::warm_up().context("cannot touch the node's memory")?;
    let mut server = Server::default();
    let mut jobs = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = jobs.next_line().await? {
        let answer = server.run(serde_json::from_str(&line)?).await;
        let answer: Answer = answer.map_err(|error| format!("{error:#}"));
        println!("{}", serde_json::to_string(&answer)?);
    }
    Ok(())
}

#[derive(Default)]
struct Server {
    /// Kept, since it takes seconds to build.
    template: Option<Template>,
    mark: Option<Usage>,
}

impl Server {
    async fn run(&mut self, job: Job) -> Result<Vec<Sample>> {
        match job {
            Job::Vms { subject: Subject::Tiffin, trial, runs } => {
                let template = match &mut self.template {
                    Some(template) => template,
                    none => none.insert(Tiffin::build_template().await?),
                };
                let tiffin = Tiffin::new(template.clone(), trials::image(trial)).await?;
                repeat(runs, || trials::run(&tiffin, trial)).await
            }
            Job::Vms { subject: Subject::Firecracker, trial, runs } => {
                let peer = Peer::<Firecracker>::new(trials::image(trial), trials::needs_disk(trial)).await?;
                repeat(runs, || trials::run(&peer, trial)).await
            }
            Job::Vms { subject: Subject::Qemu, trial, runs } => {
                let peer = Peer::<Qemu>::new(trials::image(trial), trials::needs_disk(trial)).await?;
                repeat(runs, || trials::run(&peer, trial)).await
            }
            Job::StartPods { runs } => {
                let cri = cri::Cri::take_over().await?;
                // The first pod of each runtime fills its caches.
                repeat(1, || cri.start_one_of_each()).await?;
                repeat(runs, || cri.start_one_of_each()).await
            }
            Job::Exec { containers, runs } => {
                // The first command in each container fills its caches.
                repeat(1, || cri::exec_in_each(&containers)).await?;
                repeat(runs, || cri::exec_in_each(&containers)).await
            }
            Job::Proxy { containers, runs } => {
                let ways = proxy::Ways::connect(containers).await?;
                // The first calls set up the connections.
                repeat(1, || ways.call_each()).await?;
                repeat(runs, || ways.call_each()).await
            }
            Job::MarkMemory => {
                self.mark = Some(Usage::read()?);
                Ok(Vec::new())
            }
            Job::Footprints(clones) => {
                memory::footprints(self.mark.take().context("the memory was not marked")?, &clones).await
            }
        }
    }
}

async fn repeat<F>(runs: usize, run: impl Fn() -> F) -> Result<Vec<Sample>>
where
    F: Future<Output = Result<Vec<Sample>>>,
{
    let mut samples = Vec::new();
    for _ in 0..runs {
        samples.extend(timeout(RUN_DEADLINE, run()).await.context("a run does not end")??);
    }
    Ok(samples)
}
