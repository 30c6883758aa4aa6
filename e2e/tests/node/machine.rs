//! The monitor as its host sees it.

use anyhow::Result;
use tiffin_bare::install;
use tiffin_vm::{Install, Size, build_template};

use crate::world::{SMALL, ask, field, idle, mebibytes, python, until};

#[tokio::test]
async fn a_guest_with_three_vcpus_and_five_gib_forks() -> Result<()> {
    let mut source = python(Size { vcpus: 3, memory: 5 << 30 }, include_str!("programs/high_memory.py")).await?;
    let mut clone = source.fork().await?;
    let held = ask(&mut source).await?;
    assert!(held.ends_with("high"), "{held}");
    assert_eq!(ask(&mut clone).await?, held);
    assert_eq!(clone.sh("nproc; echo $(($(grep MemTotal /proc/meminfo | tr -dc 0-9) / 1000000))").await?, "3\n5");
    Ok(())
}

#[tokio::test]
async fn memory_that_the_guest_frees_goes_back_to_the_node() -> Result<()> {
    let sandbox = idle(SMALL).await?;
    sandbox.sh("dd if=/dev/zero of=/dev/shm/big bs=1M count=96").await?;
    let full = mebibytes(&sandbox.vm, "Anonymous")?;
    sandbox.sh("rm /dev/shm/big").await?;
    until("the monitor shrinks", async || Ok(mebibytes(&sandbox.vm, "Anonymous")? + 64 < full)).await
}

#[tokio::test]
async fn a_source_and_its_clone_are_jailed() -> Result<()> {
    let source = idle(SMALL).await?;
    for vm in [&source.vm, &source.fork().await?.vm] {
        let status = |name| field(vm, "status", name);
        assert!(status("Uid")?.parse::<u32>()? > 1 << 30);
        assert_eq!([status("CapEff")?, status("CapPrm")?], ["0000000000000000"; 2]);
        assert_eq!([status("Seccomp")?, status("NoNewPrivs")?], ["2", "1"]);
        assert_eq!(std::fs::read_dir(format!("/proc/{}/root", vm.pid()))?.count(), 0);
        assert_eq!(std::fs::read_to_string(format!("/proc/{}/mountinfo", vm.pid()))?.lines().count(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_failed_trial_boot_says_so_and_quotes_the_console() -> Result<()> {
    let empty = tempfile::NamedTempFile::new()?;
    let error = build_template(&Install { initrd: empty.path().into(), ..install() }, SMALL).await.unwrap_err();
    let message = format!("{error:#}");
    assert!(message.contains("cannot boot a guest") && message.contains("the guest has stopped itself"), "{message}");
    Ok(())
}
