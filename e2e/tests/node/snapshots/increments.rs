//! A snapshot that is written against a base equals one that is written whole.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::libc;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tempfile::TempPath;
use tiffin_bare::{BUSYBOX, Sandbox, Shelf, home, install, layers, network};
use tiffin_e2e::short_or_long;
use tiffin_proto::sparse::data_ranges;
use tiffin_store::{PAGE, Snapshot};
use tiffin_vm::snapshot::{Base, Mount};
use tiffin_vm::{Size, Vm};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::{on_node, restore, template};
use crate::world::{self, SMALL, mebibytes, until};

const MIB: u64 = 1 << 20;
const SUMS: &str = "md5sum /file /dev/shm/read /dev/shm/received";

#[tokio::test]
async fn s6_an_increment_equals_a_full_save_also_after_a_restore_and_a_resize() -> Result<()> {
    let home = || {
        let mut home = home("source")?;
        network::connect(&mut home).map(|()| home)
    };
    // The larger one has RAM on both sides of the gap.
    let size = Size { memory: short_or_long(SMALL.memory, 5 << 30), ..SMALL };
    let _swap = Swap::on()?;
    let (blank, layers, shelf) = (world::template(size).await?, layers(BUSYBOX).await?, Shelf::new()?);
    let source = Sandbox::start_in(home()?, &blank, &layers, &["sleep", "99999"]).await?;
    source
        .sh("head -c 2097152 /dev/urandom > /file; sync; for n in $(seq 4); do cat /file; done > /dev/shm/ballast")
        .await?;
    let mut state = source.vm.freeze().await?;
    let base = Base { snapshot: shelf.save("base", &mut state, None).await?, state: Some(state) };
    let Base { snapshot, .. } = round("booted", &shelf, &source, base).await?;

    let sums = source.sh(SUMS).await?;
    source.vm.kill().await;
    let heir = restore(&source, template(&snapshot)?, home()?).await?;
    assert_eq!(heir.sh(SUMS).await?, sums);
    let base = round("restored", &shelf, &heir, Base { snapshot, state: None }).await?;

    heir.vm.grow(Size { vcpus: 2, memory: size.memory + 256 * MIB }).await?;
    let Base { snapshot, .. } = round("grown", &shelf, &heir, base).await?;
    let sums = heir.sh(SUMS).await?;
    heir.vm.kill().await;
    let last = restore(&heir, template(&snapshot)?, home()?).await?;
    assert_eq!(last.sh(SUMS).await?, sums);
    last.vm.kill().await;
    Ok(())
}

/// Saves two copies of one state, with the base and without, and gives the next base.
async fn round(name: &str, shelf: &Shelf, sandbox: &Sandbox, base: Base) -> Result<Base> {
    make_traffic(sandbox).await?;
    swap_out(&sandbox.vm).await?;
    // This brings some of it back.
    sandbox.sh(SUMS).await?;
    let mut state = sandbox.vm.freeze().await?;
    let mut copy = state.copy().await?;
    let began = Instant::now();
    let increment = shelf.save(name, &mut state, Some(base)).await?;
    let (time, other) = (began.elapsed(), Shelf::new()?);
    let full = other.save(name, &mut copy, None).await?;
    let (added, whole) = (increment.added_bytes(), full.added_bytes());
    println!("{name}: {added} bytes in {time:?}, against {whole} in {:?}", began.elapsed() - time);
    assert!(added < whole, "{name}: the increment has added {added} bytes, and the full save {whole}");
    assert_equal(&increment, &full)?;
    Ok(Base { snapshot: increment, state: Some(state) })
}

/// Swap space on the node, for as long as this lives.
struct Swap(TempPath);

impl Swap {
    fn on() -> Result<Self> {
        let file = tempfile::NamedTempFile::new_in("/var/tmp")?.into_temp_path();
        on_node(r#"fallocate -l 256M "$0"; mkswap -q "$0"; swapon "$0""#, &file).map(|()| Self(file))
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        let _ = on_node(r#"swapoff "$0""#, &self.0);
    }
}

/// Has the node swap out pages of the monitor, which are then in no frame.
async fn swap_out(vm: &Vm) -> Result<()> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", vm.pid()))?;
    let pidfd = pidfd_open(Pid::from_raw(vm.pid().as_raw()).context("no process")?, PidfdFlags::empty())?;
    for line in maps.lines().filter(|line| line.contains(" rw-p ")) {
        let bounds = line.split(['-', ' ']).take(2).map(|bound| usize::from_str_radix(bound, 16));
        let [start, end] = bounds.collect::<Result<Vec<_>, _>>()?[..] else { continue };
        let range = libc::iovec { iov_base: start as *mut _, iov_len: (end - start).min(1 << 30) };
        // SAFETY: the call reads one `iovec`, whose addresses are of the other process.
        unsafe { libc::syscall(libc::SYS_process_madvise, pidfd.as_raw_fd(), &range, 1, libc::MADV_PAGEOUT, 0) };
    }
    until("pages are swapped out", async || Ok(mebibytes(vm, "Swap")? > 0)).await
}

/// Has the devices write to memory, which no vCPU sees, and the balloon take some away.
async fn make_traffic(sandbox: &Sandbox) -> Result<()> {
    let listener = TcpListener::bind((network::HOST, 0)).await?;
    let script = format!(
        "set -e; dd if=/dev/urandom of=/file bs=4k count=300 seek=$((RANDOM % 400)) conv=notrunc,fsync
        dd if=/file of=/dev/shm/read bs=1M iflag=direct; wget -qO /dev/shm/received http://{}/
        dd if=/dev/zero of=/dev/shm/ballast bs=1M count=80 conv=notrunc",
        listener.local_addr()?
    );
    let serve = async {
        let mut stream = BufReader::new(listener.accept().await?.0);
        let mut request = String::new();
        while stream.read_line(&mut request).await? > "\r\n".len() {}
        let mut body = vec![0; MIB as usize];
        fastrand::fill(&mut body);
        stream
            .write_all(&[format!("HTTP/1.0 200 OK\r\nContent-Length: {MIB}\r\n\r\n").into_bytes(), body].concat())
            .await?;
        anyhow::Ok(())
    };
    tokio::try_join!(sandbox.sh(&script), serve)?;
    let full = mebibytes(&sandbox.vm, "Rss")?;
    sandbox.sh("rm /dev/shm/ballast").await?;
    until("the balloon has taken pages", async || Ok(mebibytes(&sandbox.vm, "Rss")? + 16 < full)).await
}

fn assert_equal(increment: &Snapshot, full: &Snapshot) -> Result<()> {
    let machine = &full.description().machine;
    assert_eq!(&increment.description().machine, machine);
    let mounts = [Mount::new(&install(), increment.clone())?, Mount::new(&install(), full.clone())?];
    let disks = machine.disks.values().map(|slot| format!("disk {slot}"));
    let layers = (0..machine.layers.len()).map(|slot| format!("layer {slot}"));
    for name in ["memory", "state", "blank-disk"].map(String::from).into_iter().chain(disks).chain(layers) {
        let files: [File; 2] = [mounts[0].open(&name)?.into_inner()?, mounts[1].open(&name)?.into_inner()?];
        let bytes = files[0].metadata()?.len();
        assert_eq!(bytes, files[1].metadata()?.len(), "{name}");
        let ranges = [data_ranges(&files[0], MIB)?, data_ranges(&files[1], MIB)?].concat();
        let offsets = BTreeSet::from_iter(ranges.into_iter().flat_map(|range| range.step_by(MIB as usize)));
        let (mut left, mut right) = (vec![0; MIB as usize], vec![0; MIB as usize]);
        for offset in offsets.into_iter().filter(|&offset| offset < bytes) {
            let length = MIB.min(bytes - offset) as usize;
            files[0].read_exact_at(&mut left[..length], offset)?;
            files[1].read_exact_at(&mut right[..length], offset)?;
            let wrong = left.chunks(PAGE as usize).zip(right.chunks(PAGE as usize)).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "a page differs in the MiB at {offset:#x} of {name} in {}", full.id());
        }
    }
    Ok(())
}
