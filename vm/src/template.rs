//! A blank guest that is booted once, so that pods need not boot.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{DISK_SLOT_BYTES, HUGE_PAGE, MAX_VCPUS, Request, Size, Template};
use tiffin_store::Source;
use tokio::time::timeout;

use crate::disks::TopLayer;
use crate::frozen::blank_inventory;
use crate::running::State;
use crate::survey::Survey;
use crate::{Install, Vm, files, monitor};

const BOOT_DEADLINE: Duration = Duration::from_secs(90);

/// This is also the trial that shows whether a node's KVM works: having `/dev/kvm` proves nothing.
pub async fn build_template(install: &Install, size: Size) -> Result<Template> {
    build(install, size, Duration::ZERO).await
}

/// Takes up to 45 s longer, and makes pods that start sooner and are smaller.
///
/// After boot, Linux reports its free pages in up to 16 rounds, 2 s apart and of at least 256 MiB.
/// What the template has not done of that, each of its pods does, and dirties the pages' metadata.
pub async fn build_settled_template(install: &Install, size: Size) -> Result<Template> {
    let rounds = size.memory.div_ceil(256 << 20).min(16) as u32;
    build(install, size, Duration::from_millis(2500) * (rounds + 2)).await
}

async fn build(install: &Install, size: Size, idle: Duration) -> Result<Template> {
    let (kernel, initrd) = (open(&install.kernel)?, open(&install.initrd)?);
    let (disk, blank_disk, console) = (files::disk_layer()?, files::disk_layer()?, tempfile::tempfile()?);
    tokio::try_join!(format_disk(&disk), format_disk(&blank_disk))?;
    let (sealed_disk, blank_disk) = (files::read_only(&disk)?, files::read_only(blank_disk)?);
    let max_vcpus = max_vcpus(size.vcpus)?;
    let (process, control) = monitor::spawn(install).await?;

    let boot = async {
        let start = |resources| Request::Boot { size, max_vcpus, kernel, initrd, resources };
        let tops = [(0, TopLayer::of(disk, DISK_SLOT_BYTES))].into();
        let state = State { control, inventory: blank_inventory(size, blank_disk), tops };
        let vm = Vm::launch(process, state, None, &console, start).await?;
        timeout(BOOT_DEADLINE, vm.agent().ping()).await.context("the guest does not answer")??;
        anyhow::Ok(vm)
    };
    let vm = boot.await.with_context(|| {
        format!("this node's KVM cannot boot a guest (its console ends with {})", files::console_tail(&console))
    })?;
    tokio::time::sleep(idle).await;
    let mut frozen = vm.freeze().await?;
    drop(vm);

    let survey = Survey::of(&mut frozen).await?;
    let (memory, state) = tokio::task::spawn_blocking(move || copy(&survey)).await??;
    frozen.check_alive().await?;
    frozen.process.kill().await;
    Ok(Template { memory, state, disks: [(0, sealed_disk)].into(), pager: None, inventory: frozen.inventory })
}

/// The memory and the state. Each huge page that holds anything is written whole, and the rest are holes.
fn copy(survey: &Survey) -> Result<(Fd, Fd)> {
    let (memory, state) = (files::in_memory()?, files::in_memory()?);
    state.write_all_at(&survey.layout.state, 0)?;
    memory.set_len(survey.layout.size.memory)?;
    let touched = survey.memory.compare(None)?.data;
    let (mut page, zeros, mut end) = (vec![0; HUGE_PAGE as usize], vec![0; HUGE_PAGE as usize], 0);
    for range in touched {
        for start in (end.max(range.start / HUGE_PAGE * HUGE_PAGE)..range.end).step_by(HUGE_PAGE as usize) {
            Source::read_at(&survey.memory, &mut page, start)?;
            if page != zeros {
                memory.write_all_at(&page, start).context("cannot write guest memory")?;
            }
            end = start + HUGE_PAGE;
        }
    }
    Ok((files::read_only(memory)?, files::read_only(state)?))
}

/// The room for a resize. Linux keeps counters for each vCPU that it may ever have, which makes every pod larger.
fn max_vcpus(vcpus: u8) -> Result<u8> {
    let node = std::thread::available_parallelism()?.get().min(MAX_VCPUS.into()) as u8;
    Ok(vcpus.saturating_mul(2).max(4).min(node).max(vcpus))
}

/// Makes an empty file a pod's writable disk. It needs no journal, since it never outlives its kernel.
pub async fn format_disk(disk: &File) -> Result<()> {
    disk.set_len(DISK_SLOT_BYTES)?;
    let output = tokio::process::Command::new("mke2fs")
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0"])
        .args(["-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg,sparse_super2"])
        .args(["-E", "nodiscard,lazy_itable_init=1,num_backup_sb=0", "/proc/self/fd/0"])
        .stdin(disk.try_clone()?)
        .output()
        .await
        .context("cannot run mke2fs")?;
    ensure!(output.status.success(), "mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn open(path: &Path) -> Result<Fd> {
    File::open(path).map(Fd::new).with_context(|| format!("cannot open {}", path.display()))
}
