//! What the tests share.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tiffin_bare::{BUSYBOX, PYTHON, Sandbox, home, install, layers};
use tiffin_proto::monitor::Template;
use tiffin_vm::{Home, Size, Vm, build_template};
use tokio::sync::Mutex;

pub const SMALL: Size = Size { vcpus: 1, memory: 256 << 20 };
pub const DUAL: Size = Size { vcpus: 2, memory: 256 << 20 };

pub async fn template(size: Size) -> Result<Template> {
    static BUILT: LazyLock<Mutex<HashMap<Size, Template>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().await;
    if let Some(template) = built.get(&size) {
        return Ok(template.clone());
    }
    let template = build_template(&install(), size).await?;
    Ok(built.entry(size).or_insert(template).clone())
}

pub async fn shell(size: Size, script: &str) -> Result<Sandbox> {
    Sandbox::start(&template(size).await?, &layers(BUSYBOX).await?, &["sh", "-c", script]).await
}

pub async fn idle(size: Size) -> Result<Sandbox> {
    shell(size, "exec sleep 99999").await
}

/// Returns once the program has printed `ready`.
pub async fn python(size: Size, program: &str) -> Result<Sandbox> {
    python_in(home("source")?, &template(size).await?, program).await
}

pub async fn python_in(home: Home, template: &Template, program: &str) -> Result<Sandbox> {
    let arguments = ["python3", "-uSI", "-c", program];
    let mut sandbox = Sandbox::start_in(home, template, &layers(PYTHON).await?, &arguments).await?;
    let mut printed = String::new();
    loop {
        match sandbox.line().await.with_context(|| printed.clone())? {
            line if line == "ready" => return Ok(sandbox),
            line => printed += &format!("{line}\n"),
        }
    }
}

/// Signals the first process, and gives the line that it answers with.
pub async fn ask(sandbox: &mut Sandbox) -> Result<String> {
    sandbox.main.handle().signal(10)?;
    sandbox.line().await
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < Duration::from_secs(120), "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// The value of a `Name: value` line in one of the monitor's files under `/proc`.
pub fn field(vm: &Vm, file: &str, name: &str) -> Result<String> {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", vm.pid()))?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next());
    Ok(value.with_context(|| format!("{file} has no {name}"))?.into())
}

pub fn mebibytes(vm: &Vm, name: &str) -> Result<u64> {
    Ok(field(vm, "smaps_rollup", name)?.parse::<u64>()? >> 10)
}
