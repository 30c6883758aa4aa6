//! `hack/bench`: runs the chosen rows, and prints each as it ends.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tiffin_bench::remote::{Baseline, Node, describe_node};
use tiffin_bench::report::{self, Outcome};
use tiffin_bench::rows;

/// Measures tiffin beside Firecracker or QEMU, and beside runc
#[derive(Parser)]
#[command(bin_name = "hack/bench")]
struct Arguments {
    #[command(flatten)]
    baseline: Baseline,
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Run every case this many times
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// A row, such as `pause`, or one case, such as `pause:512`; without any, all
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

fn main() -> Result<()> {
    let Arguments { baseline, json, runs, names } = Arguments::parse();
    let cases = rows::select(&names)?;
    let mut node = Node::connect(&baseline)?;
    // Before the first row and after each, so that a bad path fails early and an interrupted run keeps its results.
    let save = |outcomes: &[Outcome]| {
        let Some(path) = &json else { return Ok(()) };
        std::fs::write(path, serde_json::to_string_pretty(outcomes)? + "\n")
            .with_context(|| format!("cannot write {path:?}"))
    };
    save(&[])?;

    println!("{}\n\n{}", describe_node()?, report::heading());
    let (began, mut outcomes, mut failed) = (Instant::now(), Vec::new(), Vec::new());
    for mut case in cases {
        case.runs = runs.map_or(case.runs, NonZeroUsize::get);
        match case.run(&mut node) {
            Ok(new) => {
                new.iter().for_each(|outcome| println!("{outcome}"));
                outcomes.extend(new);
                save(&outcomes)?;
            }
            Err(error) => {
                println!("{} FAILED: {error:#}", case.full_name());
                failed.push(case.full_name());
            }
        }
    }
    let met = outcomes.iter().filter(|outcome| outcome.met).count();
    println!("\n{met} of {} targets met, in {:.0?}.", outcomes.len() + failed.len(), began.elapsed());
    ensure!(failed.is_empty(), "these could not be measured: {}", failed.join(", "));
    Ok(())
}
