//! Upstream's CRI validation suite, under runc as the control and under tiffin.

mod report;

use std::io;

use anyhow::{Result, ensure};

use self::report::Report;
use crate::build::critest;
use crate::cluster::{Lab, Shape, plan};
use crate::{cache, host, product};

pub const NAME: &str = "critest";
const SCRIPT: &str = "/usr/local/bin/run-critest";
const PAGE: &str = "docs/compatibility.md";

pub fn run() -> Result<()> {
    let (lab, _lease) = product::deploy(&Shape::default())?;
    compare(&lab)
}

fn compare(lab: &Lab) -> Result<()> {
    let page = cache::read_text(cache::checkout().join(PAGE))?;
    let excepted = report::exceptions(&page);
    install(lab)?;
    let (runc, tiffin) = (validate(lab, "runc", &[])?, validate(lab, "tiffin", &excepted)?);
    let faults = report::faults(&runc, &tiffin, &excepted);
    faults.iter().for_each(|fault| println!("critest: {fault}"));
    ensure!(faults.is_empty(), "critest does not bear out {PAGE}; its reports are in {}", lab.state.logs().display());
    Ok(())
}

fn install(lab: &Lab) -> Result<()> {
    lab.push(&critest::program()?, NAME)?;
    lab.put(lab.node(1)?, SCRIPT, include_bytes!("critest/run.sh"))?;
    let images = critest::images()?;
    lab.inside(|| images.iter().try_for_each(|(name, image)| image.push(plan::REGISTRY, name).map(drop)))
}

/// On an emulated node, a case that should not have failed gets a second try, as an end-to-end test does.
fn validate(lab: &Lab, handler: &str, excepted: &[&str]) -> Result<Report> {
    eprintln!("lab: critest under {handler}");
    let mut report = attempt(lab, handler, "", handler)?;
    if let Some(focus) = report.focus_on_failures(excepted).filter(|_| !host::has_nested_kvm()) {
        for name in report.amend(attempt(lab, handler, &focus, &format!("{handler}-again"))?) {
            eprintln!("lab: this needed a second try: {name}");
        }
    }
    println!("critest under {handler}: {report}");
    Ok(report)
}

/// Runs the cases that match `focus`, and keeps their report among the lab's logs.
fn attempt(lab: &Lab, handler: &str, focus: &str, log: &str) -> Result<Report> {
    let command = [SCRIPT, "-runtime-handler", handler, "-ginkgo.focus", focus];
    let json = lab.execute(lab.node(1)?, &command, io::empty())?;
    cache::write(lab.state.logs().join(format!("critest-{log}.json")), &json)?;
    Report::parse(&json)
}
