//! `hack/test`: the lints, the unit tests, the end-to-end tests, then critest.

mod critest;
mod end_to_end;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::build::{tools, workbench};
use crate::cache;
use crate::process::{Run, cmd};
use crate::product::{self, cargo};

const END_TO_END: [&str; 2] = ["--test=cluster", "--test=node"];

#[derive(clap::Args)]
pub struct Selection {
    /// Add the long suites
    #[arg(long)]
    all: bool,
    /// Run only the tests whose names contain this, and skip the lints
    filter: Option<String>,
}

pub fn run(selection: &Selection) -> Result<()> {
    product::prepare()?;
    let filter = selection.filter.as_deref();
    if filter.is_none() {
        lint()?;
    }
    let unit = test_programs(&[])?;
    let end_to_end = test_programs(&END_TO_END)?;
    let with_critest = selection.all && critest::NAME.contains(filter.unwrap_or_default());
    let mut selected = usize::from(with_critest);
    for program in unit.iter().chain(&end_to_end) {
        selected += program.tests(selection)?.len();
    }
    ensure!(selected > 0, "no test has {:?} in its name", filter.unwrap_or_default());

    for program in &unit {
        if !program.tests(selection)?.is_empty() {
            eprintln!("lab: unit tests of {}", program.name);
            cmd!(program.path, "--quiet").args(filter).current_dir(&program.package).loudly()?;
        }
    }
    if filter.is_none() {
        cargo("test").args(["--doc", "--quiet"]).loudly()?;
    }
    end_to_end.iter().try_for_each(|program| workbench::build_for(&program.tests(selection)?))?;
    let tested = end_to_end::run(&end_to_end, selection);
    if with_critest { tested.and(critest::run()) } else { tested }
}

fn lint() -> Result<()> {
    let check = |command: &mut Command| command.current_dir(cache::checkout()).loudly();
    check(cmd!("cargo", "fmt", "--all", "--check"))?;
    check(cmd!("shellcheck").args(sources(&["hack", ".ci/run", "*.sh"])?))?;
    check(cargo("clippy").args(["--all-targets", "--", "-D", "warnings"]))?;
    // `--all-targets` leaves out those with `test = false`.
    check(cargo("clippy").args(END_TO_END).args(["--", "-D", "warnings"]))?;

    let python = tools::python()?.join("bin/python");
    check(cmd!(python, "-m", "ruff", "check", "--no-cache"))?;
    check(cmd!(python, "-m", "ruff", "format", "--check", "--no-cache"))?;
    let typed = sources(&["*.py", ":!:*/tests/*", ":!:e2e/*"])?;
    if !typed.is_empty() {
        let mypy =
            cmd!(python, "-m", "mypy", "--strict", "--scripts-are-modules", "--cache-dir", cache::root().join("mypy"));
        check(mypy.args(typed))?;
    }
    Ok(())
}

/// The checkout's files that match git's patterns, committed or not.
fn sources(patterns: &[&str]) -> Result<Vec<String>> {
    let git = cmd!("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--");
    let names = git.args(patterns).current_dir(cache::checkout()).read()?;
    Ok(names.split_terminator('\0').filter(|name| cache::checkout().join(name).exists()).map(String::from).collect())
}

struct TestProgram {
    name: String,
    path: PathBuf,
    /// Where cargo would run it.
    package: PathBuf,
}

fn test_programs(targets: &[&str]) -> Result<Vec<TestProgram>> {
    let mut cargo = cargo("test");
    cargo.args(["--no-run", "--message-format=json-render-diagnostics"]).args(targets);
    let output = cargo.stderr(Stdio::inherit()).tethered().output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the tests do not compile");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    Ok(messages.collect::<Result<Vec<_>, _>>()?.iter().filter_map(TestProgram::from_message).collect())
}

impl TestProgram {
    fn from_message(message: &Value) -> Option<Self> {
        (message["profile"]["test"] == true).then_some(Self {
            name: message["target"]["name"].as_str()?.into(),
            path: message["executable"].as_str()?.into(),
            package: PathBuf::from(message["manifest_path"].as_str()?).parent()?.into(),
        })
    }

    /// The long suites are the tests that are marked `#[ignore]`.
    fn tests(&self, selection: &Selection) -> Result<Vec<String>> {
        let long = if selection.all { Vec::new() } else { self.list(selection, &["--ignored"])? };
        Ok(self.list(selection, &[])?.into_iter().filter(|test| !long.contains(test)).collect())
    }

    fn list(&self, selection: &Selection, flags: &[&str]) -> Result<Vec<String>> {
        let list = cmd!(self.path, "--list").args(flags).args(&selection.filter).read()?;
        Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
    }
}
