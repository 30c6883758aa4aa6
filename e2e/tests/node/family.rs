//! Sources, clones, and clones of clones.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use futures::future::try_join_all;
use tiffin_bare::home;
use tiffin_vm::Vm;

use crate::world::{SMALL, ask, idle, mebibytes, shell};

/// What the monitor has open, besides its standard input and output.
fn descriptors(vm: &Vm) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", vm.pid()))?;
    entries.map(|entry| Ok(std::fs::read_link(entry?.path())?)).collect()
}

#[tokio::test]
async fn a_fork_of_a_fork_works_twenty_deep_and_outlives_every_ancestor() -> Result<()> {
    let counter = "trap 'n=$((n+1)); echo $n' USR1; echo ready; while :; do sleep 99999 & wait; done";
    let mut sandbox = shell(SMALL, counter).await?;
    assert_eq!(sandbox.line().await?, "ready");
    for depth in 1..=20 {
        assert_eq!(ask(&mut sandbox).await?, depth.to_string());
        sandbox.sh(&format!("echo {depth} > /synced.{depth}; sync; echo {depth} >> /unsynced")).await?;
        let clone = sandbox.fork().await?;
        sandbox.sh("echo ancestor > /synced.1; echo ancestor >> /unsynced; sync").await?;
        sandbox.vm.kill().await;
        sandbox = clone;
    }
    // Direct reads come from the disk's layers, not from the inherited cache.
    let read = "for n in $(seq 20); do dd if=/synced.$n bs=4096 iflag=direct 2>/dev/null; done; cat /unsynced";
    let expected: Vec<_> = (1..=20).chain(1..=20).map(|depth| depth.to_string()).collect();
    assert_eq!(sandbox.sh(read).await?, expected.join("\n"));
    Ok(())
}

#[tokio::test]
async fn a_clone_pays_only_for_what_it_changes_and_holds_nothing_of_its_source() -> Result<()> {
    let source = idle(SMALL).await?;
    let fill = "yes | head -c 1048576 > /m; for n in $(seq 64); do cat /m; done > /dev/shm/big";
    source.sh(fill).await?;
    let clone = source.fork().await?;
    assert_eq!(clone.sh("cat /dev/shm/big > /dev/null; stat -c %s /dev/shm/big").await?, (64 << 20).to_string());
    let (private, shared) = (mebibytes(&clone.vm, "Private_Dirty")?, mebibytes(&clone.vm, "Shared_Dirty")?);
    assert!(private < 16 && shared > 64, "{private} MiB private, {shared} MiB shared");

    let (ours, theirs) = (descriptors(&clone.vm)?, descriptors(&source.vm)?);
    assert_eq!(ours.len(), theirs.len(), "{ours:?}\n{theirs:?}");
    let sockets = |all: &[PathBuf]| -> HashSet<_> {
        all.iter().filter(|target| target.to_string_lossy().starts_with("socket:")).cloned().collect()
    };
    assert!(sockets(&ours).is_disjoint(&sockets(&theirs)));
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", clone.vm.pid()))?;
    assert_eq!(maps.matches("kvm-vcpu").count(), 1, "the source's vCPU is still mapped");
    Ok(())
}

#[tokio::test]
async fn o5_sixty_four_clones_thaw_at_once_while_their_source_dies() -> Result<()> {
    let source = idle(SMALL).await?;
    source.sh("echo inherited > /note").await?;
    let mut frozen = source.vm.freeze().await?;
    let mut copies = Vec::new();
    for index in 0..64 {
        if index == 32 {
            source.vm.kill().await;
        }
        copies.push((frozen.copy().await?, home(&format!("clone-{index}"))?));
    }
    drop(frozen);
    let clones = try_join_all(copies.into_iter().map(|(frozen, home)| source.thaw(frozen, home))).await?;
    let answers = try_join_all(clones.iter().map(|clone| clone.sh("hostname >> /note; cat /note"))).await?;
    let expected: Vec<_> = (0..64).map(|index| format!("inherited\nclone-{index}")).collect();
    assert_eq!(answers, expected);
    Ok(())
}
