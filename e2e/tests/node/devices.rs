//! Nothing that a vCPU or a device was doing is lost at a freeze.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use tiffin_bare::{CONTAINER, home, install};
use tiffin_e2e::short_or_long;
use tiffin_proto::guest::{Command as Exec, Output};
use tiffin_proto::node::DISK_DIRECTORY;
use tiffin_vm::{Cgroup, Home, build_template};

use crate::world::{DUAL, SMALL, ask, idle, python, python_in};

#[tokio::test]
async fn s3_streams_survive_a_pause_end_with_their_vm_and_never_break_a_clones_channel() -> Result<()> {
    let mut sandbox = idle(SMALL).await?;
    for _ in 0..short_or_long(10, 200) {
        // It ends when its input does, as it does in a clone.
        let mut echo = sandbox.vm.agent().exec(CONTAINER, Exec::Args(vec!["cat".into()]), true).await?;
        let (input, sent): (_, Vec<u8>) = (echo.handle(), (0..300_000u32).map(|byte| (byte % 251) as u8).collect());
        let read_back = async {
            let mut received = Vec::new();
            while received.len() < sent.len() {
                let Output::Stdout(bytes) = echo.next().await? else { anyhow::bail!("cat has ended") };
                received.extend(bytes);
            }
            Ok(received)
        };
        let (received, (), short, clone) =
            tokio::try_join!(read_back, input.write_stdin(&sent), sandbox.sh("echo short"), sandbox.fork())?;
        assert!(received == sent, "the stream changed across the pause");
        assert_eq!(short, "short");

        sandbox.vm.kill().await;
        assert!(echo.next().await.is_err(), "a cut stream must end with an error");
        assert_eq!(clone.sh("echo alive").await?, "alive");
        sandbox = clone;
    }
    Ok(())
}

#[tokio::test]
async fn s4_timers_and_vector_registers_of_two_vcpus_survive_every_thaw() -> Result<()> {
    let mut sandbox = python(DUAL, include_str!("programs/vector_registers.py")).await?;
    for generation in 0..short_or_long(15, 500) {
        sandbox = sandbox.fork().await?;
        // The answer takes two sleeps, which only the guest's own timer can end.
        assert_eq!(ask(&mut sandbox).await?, "whole", "generation {generation}");
    }
    Ok(())
}

#[tokio::test]
async fn s5_acknowledged_writes_are_in_every_clone_and_a_stalled_disk_fails_the_freeze() -> Result<()> {
    let disk = SlowDisk::mount()?;
    let template = build_template(&install(), SMALL).await?;
    let home = Home { cgroup: Some(disk.cgroup.clone()), ..home("writer")? };
    let mut source = python_in(home, &template, include_str!("programs/direct_writes.py")).await?;
    let checked = |answer: String| -> Result<u64> {
        let Some(("0", newest)) = answer.split_once(' ') else { anyhow::bail!("wrong blocks, newest write: {answer}") };
        Ok(newest.parse()?)
    };

    disk.limit("wiops=150")?;
    let mut newest = Vec::new();
    for _ in 0..short_or_long(6, 100) {
        newest.push(checked(ask(&mut source.fork().await?).await?)?);
    }
    assert!(newest.first() < newest.last(), "the source made no progress: {newest:?}");

    disk.limit("wbps=2")?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let lift = async {
        tokio::time::sleep(Duration::from_secs(23)).await;
        disk.limit("wbps=max wiops=max")
    };
    let (frozen, lifted) = tokio::join!(source.vm.freeze(), lift);
    lifted?;
    assert!(frozen.is_err_and(|error| error.to_string().contains("cannot stop its containers")));
    checked(ask(&mut source).await?)?;
    checked(ask(&mut source.fork().await?).await?)?;
    source.vm.kill().await;
    Ok(())
}

/// A file system for this thread's disk layers that writes at once, so that a cgroup can slow it down.
struct SlowDisk {
    cgroup: Cgroup,
    device: u64,
}

impl SlowDisk {
    fn mount() -> Result<Self> {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
        let script = r#"mount --make-rprivate / && image=$(mktemp -p /var/tmp) && truncate -s 1G "$image" &&
            mke2fs -q -t ext4 -b 4096 -O ^has_journal "$image" && mount -o loop,sync "$image" "$0" && rm "$image" &&
            echo +io > /sys/fs/cgroup/cgroup.subtree_control"#;
        ensure!(Command::new("sh").args(["-c", script, DISK_DIRECTORY]).status()?.success(), "cannot mount a disk");
        let cgroup = Cgroup::create("/sys/fs/cgroup/tiffin-test-slow-disk")?;
        Ok(Self { cgroup, device: std::fs::metadata(DISK_DIRECTORY)?.dev() })
    }

    fn limit(&self, limits: &str) -> Result<()> {
        let (major, minor) = (nix::sys::stat::major(self.device), nix::sys::stat::minor(self.device));
        Ok(std::fs::write(self.cgroup.path().join("io.max"), format!("{major}:{minor} {limits}"))?)
    }
}

impl Drop for SlowDisk {
    fn drop(&mut self) {
        let _ = self.limit("wbps=max wiops=max");
        let _ = nix::mount::umount2(DISK_DIRECTORY, nix::mount::MntFlags::MNT_DETACH);
        let _ = std::fs::remove_dir(self.cgroup.path());
    }
}
