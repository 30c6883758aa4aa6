//! Runs the suites that need the lab.
//!
//! The emulator now and then crashes a nested guest, or a whole node. So on emulated nodes, and only there, a test
//! that did not pass gets a second try, and the summary names it.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Selection, TestProgram};
use crate::cluster::{Lab, Lease, Shape};
use crate::process::{Run, join};
use crate::{host, product};

/// The name of the `node` suite on the node.
const NODE_TESTS: &str = "tiffin-e2e-node";
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub fn run(programs: &[TestProgram], selection: &Selection) -> Result<()> {
    let tries = if host::has_nested_kvm() { 1 } else { 2 };
    let (mut deployed, mut total, mut failed, mut retried) = (None, 0, Vec::new(), Vec::new());
    let mut skipped = Vec::new();
    for program in programs {
        let mut waiting = program.tests(selection)?;
        if !waiting.is_empty() && !living_lab(&mut deployed)?.state.agent_sandbox().exists() {
            skipped.extend(waiting.extract_if(.., |test| test.starts_with("sandboxes::")));
        }
        total += waiting.len();
        for attempt in 0..tries {
            if waiting.is_empty() {
                break;
            }
            if attempt > 0 {
                retried.extend(waiting.clone());
            }
            eprintln!("lab: end-to-end tests: {}{}", program.name, if attempt > 0 { ", second try" } else { "" });
            let lab = living_lab(&mut deployed)?;
            let mut command = command(lab, program, selection)?;
            let passed = passes(lab, command.args(["--include-ignored", "--exact"]).args(&waiting))?;
            waiting.retain(|test| !passed.contains(test));
        }
        failed.extend(waiting);
    }
    if !retried.is_empty() {
        eprintln!("lab: these needed a second try: {}", retried.join(", "));
    }
    if !skipped.is_empty() {
        eprintln!("lab: THESE WERE SKIPPED, since the lab lacks agent-sandbox: {}", skipped.join(", "));
    }
    println!("end-to-end: {} passed, {} failed, {} skipped", total - failed.len(), failed.len(), skipped.len());
    ensure!(failed.is_empty(), "these end-to-end tests failed: {}", failed.join(", "));
    Ok(())
}

fn living_lab(deployed: &mut Option<(Lab, Lease)>) -> Result<&Lab> {
    if Lab::find()?.is_none() {
        *deployed = None;
    }
    match deployed {
        Some((lab, _)) => Ok(lab),
        none => Ok(&none.insert(product::deploy(&Shape::default())?).0),
    }
}

/// The `node` suite runs on the first node, and the other beside the control plane.
fn command(lab: &Lab, program: &TestProgram, selection: &Selection) -> Result<Command> {
    let long_forms = selection.all.then_some("TIFFIN_TEST_ALL=1");
    let mut command = lab.command("env")?;
    if program.name == "node" {
        lab.push(&program.path, NODE_TESTS)?;
        command.arg(env::current_exe()?).args(["node", "--", "env"]);
        command.args(long_forms).args([NODE_TESTS, "--test-threads=1"]);
    } else {
        command.args(long_forms).arg(&program.path).arg("--test-threads=2").current_dir(&program.package);
    }
    Ok(command)
}

/// Shows the output, and gives the tests that it says have passed. Gives up if the lab ends.
fn passes(lab: &Lab, command: &mut Command) -> Result<Vec<String>> {
    lab.inside(|| {
        let mut child = command.tethered().stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("the output is not piped")?);
        thread::scope(|scope| {
            let lines = output.lines().map_while(Result::ok).inspect(|line| println!("{line}"));
            let passed = scope.spawn(|| lines.filter_map(|line| passed_test(&line).map(String::from)).collect());
            while child.try_wait()?.is_none() {
                if Lab::find()?.is_none() {
                    eprintln!("lab: the lab has ended; docs/lab.md says where to find out why");
                    child.kill()?;
                }
                thread::sleep(WATCH_INTERVAL);
            }
            Ok(join(passed))
        })
    })
}

fn passed_test(line: &str) -> Option<&str> {
    line.strip_prefix("test ")?.strip_suffix(" ... ok")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_says_ok_is_a_pass() {
        let lines = ["test a::b ... ok", "test a::c ... FAILED", "test a::d ... ignored", "test a::e ... ", "ok"];
        assert_eq!(lines.into_iter().filter_map(passed_test).collect::<Vec<_>>(), ["a::b"]);
    }
}
