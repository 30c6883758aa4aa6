//! Upstream's CRI validation suite, under runc as the control and under tiffin, each without and with the CRI proxy.

mod report;

use std::io;

use anyhow::{Result, ensure};

use self::report::Report;
use crate::build::critest;
use crate::cluster::{Lab, Shape, plan};
use crate::{cache, host, product};

pub const NAME: &str = "critest";
const SCRIPT: &str = "/usr/local/bin/run-critest";
/// The script's names for its two sockets.
const DIRECT: &str = "containerd";
const PROXIED: &str = "cri";
const PAGE: &str = "docs/compatibility.md";

pub fn run() -> Result<()> {
    let (lab, _lease) = product::deploy(&Shape::default())?;
    compare(&lab)
}

fn compare(lab: &Lab) -> Result<()> {
    let page = cache::read_text(cache::checkout().join(PAGE))?;
    let excepted = report::exceptions(&page);
    install(lab)?;
    let (runc, tiffin) = (validate(lab, "runc", DIRECT, &[])?, validate(lab, "tiffin", DIRECT, &excepted)?);
    let mut faults = report::faults(&runc, &tiffin, &excepted);
    for (handler, direct) in [("runc", &runc), ("tiffin", &tiffin)] {
        let proxied = validate(lab, handler, PROXIED, &direct.failed_titles())?;
        faults.extend(report::proxy_faults(handler, direct, &proxied));
    }
    faults.iter().for_each(|fault| println!("critest: {fault}"));
    ensure!(faults.is_empty(), "critest does not bear out {PAGE}; its reports are in {}", lab.state.logs().display());
    Ok(())
}

fn install(lab: &Lab) -> Result<()> {
    lab.push(&critest::program()?, NAME)?;
    lab.put(lab.node(1)?, SCRIPT, include_bytes!("critest/run.sh"))?;
    lab.put(lab.node(1)?, "/usr/local/bin/with-containerd", include_bytes!("critest/with-containerd.sh"))?;
    let images = critest::images()?;
    lab.inside(|| images.iter().try_for_each(|(name, image)| image.push(plan::REGISTRY, name).map(drop)))
}

/// On an emulated node, a case that should not have failed gets a second try, as an end-to-end test does.
fn validate(lab: &Lab, handler: &str, socket: &str, excepted: &[&str]) -> Result<Report> {
    let pass = format!("critest under {handler} at {socket}.sock");
    eprintln!("lab: {pass}");
    let mut report = attempt(lab, handler, socket, "")?;
    if let Some(focus) = report.focus_on_failures(excepted).filter(|_| !host::has_nested_kvm()) {
        for name in report.amend(attempt(lab, handler, socket, &focus)?) {
            eprintln!("lab: this needed a second try: {name}");
        }
    }
    println!("{pass}: {report}");
    Ok(report)
}

/// Runs the cases that match `focus`, and keeps their report among the lab's logs.
fn attempt(lab: &Lab, handler: &str, socket: &str, focus: &str) -> Result<Report> {
    let command = [SCRIPT, socket, "-runtime-handler", handler, "-ginkgo.focus", focus];
    let json = lab.execute(lab.node(1)?, &command, io::empty())?;
    let again = if focus.is_empty() { "" } else { "-again" };
    cache::write(lab.state.logs().join(format!("critest-{handler}-{socket}{again}.json")), &json)?;
    Report::parse(&json)
}
