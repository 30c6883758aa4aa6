//! Real VMs on their way through the store.

mod increments;
mod pagers;
mod processors;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use tiffin_bare::{Sandbox, Shelf, home, install};
use tiffin_e2e::short_or_long;
use tiffin_store::Snapshot;
use tiffin_vm::snapshot::{Base, Mount};
use tiffin_vm::{Frozen, Home, Template};

use crate::world::{SMALL, idle};

/// With the snapshot's own image layers, as on a node that lacks them.
fn template(snapshot: &Snapshot) -> Result<Template> {
    Mount::new(&install(), snapshot.clone())?.template(|_| None)
}

async fn restore(source: &Sandbox, template: Template, home: Home) -> Result<Sandbox> {
    source.thaw(Frozen::load(&install(), template, None).await?, home).await
}

fn on_node(script: &str, argument: &Path) -> Result<()> {
    ensure!(Command::new("sh").args(["-ec", script]).arg(argument).status()?.success(), "`{script}` has failed");
    Ok(())
}

#[tokio::test]
async fn s10_the_last_generation_has_every_marker_when_all_its_ancestors_are_gone() -> Result<()> {
    let (shelf, generations) = (Shelf::new()?, short_or_long(3, 50));
    let (mut sandbox, mut parent, mut times) = (idle(SMALL).await?, None::<Snapshot>, Vec::new());
    for generation in 1..=generations {
        sandbox.sh(&format!("echo {generation} >> /markers; echo {generation} >> /dev/shm/markers")).await?;
        let base = parent.clone().map(|snapshot| Base { snapshot, state: None });
        let snapshot = shelf.save(&generation.to_string(), &mut sandbox.vm.freeze().await?, base).await?;
        sandbox.vm.kill().await;
        if let Some(parent) = parent.replace(snapshot.clone()) {
            let (added, size) = (snapshot.added_bytes(), snapshot.size());
            assert!(added < size / 4, "generation {generation} has added {added} of its {size} bytes");
            shelf.store.remove(Shelf::NAMESPACE, parent.id())?;
        }
        shelf.store.collect()?;
        let began = Instant::now();
        sandbox = restore(&sandbox, template(&snapshot)?, home("heir")?).await?;
        times.push(began.elapsed());
    }
    assert_eq!(shelf.store.list()?.len(), 1);
    let markers = sandbox.sh("cat /markers /dev/shm/markers").await?;
    let expected = (1..=generations).chain(1..=generations).map(|generation| generation.to_string());
    assert_eq!(Vec::from_iter(markers.lines()), Vec::from_iter(expected));
    println!("a restore takes, by depth: {times:.1?}");
    Ok(())
}

#[tokio::test]
async fn o4_a_disk_that_fills_halfway_spoils_neither_the_source_nor_the_retry() -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    let root = tempfile::tempdir()?;
    let mount = r#"mount --make-rprivate /; truncate -s 256M "$0/image"; mke2fs -q -t ext4 -b 4096 -N 400 -m 0 "$0/image"
        mount -o loop "$0/image" "$0""#;
    on_node(mount, root.path())?;
    let (shelf, source) = (Shelf::at(root)?, idle(SMALL).await?);
    let root = shelf.root.path();
    let mut state = source.vm.freeze().await?;
    let first = shelf.save("first", &mut state, None).await?;
    let mut base = async || anyhow::Ok(Some(Base { snapshot: first.clone(), state: Some(state.copy().await?) }));
    let chunks = || fs::read_dir(root.join(Shelf::NAMESPACE).join("chunks")).map(Iterator::count);
    let before = chunks()?;

    // The store sees that blocks will run out. That inodes have, only the kernel tells it.
    let no_blocks = r#"fallocate -l $(($(stat -f -c %a "$0") * 4096 - 4000000)) "$0/filler.0""#;
    let no_inodes = r#"cd "$0"; touch $(seq -f filler.%g $(($(stat -f -c %d .) - 4)))"#;
    for (name, fill) in [("blocks", no_blocks), ("inodes", no_inodes)] {
        source.sh(&format!("head -c 6000000 /dev/urandom | tee /{name} > /dev/shm/{name}")).await?;
        on_node(fill, root)?;
        let failed = shelf.save("second", &mut source.vm.freeze().await?, base().await?).await;
        let error = format!("{:#}", failed.err().expect("it has fitted"));
        assert!(error.contains("budget") && error.contains("No space left") == (name == "inodes"), "{error}");
        assert_eq!((shelf.store.list()?.len(), chunks()?), (1, before));
        assert_eq!(fs::read_dir(root.join(Shelf::NAMESPACE).join("scratch"))?.count(), 0);
        on_node(r#"rm "$0"/filler.*; sync -f "$0""#, root)?;
    }

    let second = shelf.save("second", &mut source.vm.freeze().await?, base().await?).await?;
    // Deleting is the way out of a full disk.
    std::io::copy(&mut std::io::repeat(1), &mut File::create(root.join("filler.0"))?).unwrap_err();
    shelf.store.remove(Shelf::NAMESPACE, "first")?;
    let sums = "md5sum /blocks /inodes /dev/shm/*";
    assert_eq!(restore(&source, template(&second)?, home("retry")?).await?.sh(sums).await?, source.sh(sums).await?);
    Ok(nix::mount::umount2(root, nix::mount::MntFlags::MNT_DETACH)?)
}
