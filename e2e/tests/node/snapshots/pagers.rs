//! A guest that runs from a snapshot gets its true bytes, or none.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tiffin_bare::{Shelf, home};

use super::{on_node, restore, template};
use crate::world::{SMALL, idle, until};

const SUM: &str = "md5sum /dev/shm/ballast";

#[tokio::test]
async fn s7_s11_a_guest_dies_rather_than_read_a_damaged_chunk_or_go_without_its_pager() -> Result<()> {
    let (shelf, source) = (Shelf::new()?, idle(SMALL).await?);
    let sum = source.sh(&format!("head -c 16777216 /dev/urandom >/dev/shm/ballast; {SUM}")).await?;
    let snapshot = shelf.save("paged", &mut source.vm.freeze().await?, None).await?;
    let directory = shelf.root.path().join(Shelf::NAMESPACE).join("snapshots/paged");
    let heir = async || restore(&source, template(&snapshot)?, home("heir")?).await;
    let pagers = || -> Result<Vec<PathBuf>> {
        let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
        Ok(processes.filter(|it| fs::read_link(it.join("fd/0")).is_ok_and(|input| input == directory)).collect())
    };

    assert_eq!(heir().await?.sh(SUM).await?, sum);
    until("the pager has ended with its last guest", async || Ok(pagers()?.is_empty())).await?;

    let orphan = heir().await?;
    on_node(r#"kill -KILL "${0##*/}""#, pagers()?.first().context("there is no pager")?)?;
    assert!(orphan.sh(SUM).await.is_err());
    orphan.vm.exited().await;

    let unlucky = heir().await?;
    let damage = r#"cd "$0"; for raw in $(find -size +1000k); do printf damage | dd of=$raw bs=1 seek=99 conv=notrunc status=none; done"#;
    on_node(damage, &directory)?;
    assert!(unlucky.sh(SUM).await.is_err());
    unlucky.vm.exited().await;
    assert!(format!("{:#}", snapshot.verify().unwrap_err()).contains("is damaged"));
    Ok(())
}
