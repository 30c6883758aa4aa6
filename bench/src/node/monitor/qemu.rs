//! QEMU's microvm on KVM. A source's RAM is a file, which a snapshot copies and clones map privately.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, VsockAddr, connect, socket};
use serde_json::{Value, json};
use tiffin_bare::install;
use tiffin_egress::TAP;
use tiffin_proto::guest::VSOCK_PORT;
use tiffin_proto::monitor::KERNEL_ARGUMENTS;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::peer::{API, DISK, Engine, IMAGE, SNAPSHOT_MEMORY, SNAPSHOT_STATE, await_socket, spawn};
use super::{Role, SIZE};
use crate::node::system::{self, poll};

const SOURCE_MEMORY: &str = "../huge/source";

pub struct Qemu {
    directory: PathBuf,
    /// The guest's vsock address, which is unique on the node.
    cid: u32,
    qmp: BufReader<UnixStream>,
}

impl Qemu {
    async fn spawn(directory: &Path, role: Role, memory: &str, args: &[&str]) -> Result<(Child, Self)> {
        static SPAWNED: AtomicU32 = AtomicU32::new(0);
        let cid = (std::process::id() << 9) + SPAWNED.fetch_add(1, Ordering::Relaxed) % 512;
        let (install, bytes) = (install(), SIZE.memory);
        let mut command = Command::new("qemu-system-x86_64");
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-machine", "microvm,acpi=off,rtc=off,memory-backend=ram", "-accel", "kvm"])
            .args(["-cpu", "host", "-smp", &SIZE.vcpus.to_string(), "-m", &format!("{bytes}B")])
            .args(["-object", &format!("{memory},id=ram,size={bytes}")])
            .args([Path::new("-kernel"), &install.kernel, Path::new("-initrd"), &install.initrd])
            .args(["-append", KERNEL_ARGUMENTS, "-serial", "stdio"])
            .args(["-qmp", &format!("unix:{API},server=on,wait=off")]);
        for (id, file, read_only) in [("disk", DISK, "off"), ("image", IMAGE, "on")] {
            let drive = format!("id={id},file={file},readonly={read_only},format=raw,if=none,cache=unsafe");
            command.args(["-drive", &drive, "-device", &format!("virtio-blk-device,drive={id}")]);
        }
        command.args(["-device", &format!("vhost-vsock-device,guest-cid={cid}")]).args(args);
        if role == Role::Worker {
            command.args(["-netdev", &format!("tap,id=tap,ifname={TAP},vhost=on,script=no,downscript=no")]);
            command.args(["-device", "virtio-net-device,netdev=tap"]);
        }

        let mut process = spawn(&mut command, directory)?;
        let socket = directory.join(API);
        let stream = await_socket(&mut process, async || Ok(UnixStream::connect(&socket).await?)).await?;
        let mut qemu = Self { directory: directory.into(), cid, qmp: BufReader::new(stream) };
        qemu.call("qmp_capabilities", json!({})).await?;
        Ok((process, qemu))
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.qmp.write_all(format!("{request}\n").as_bytes()).await?;
        let mut lines = (&mut self.qmp).lines();
        // The greeting and events come between the replies.
        while let Some(line) = lines.next_line().await? {
            let message: Value = serde_json::from_str(&line)?;
            ensure!(message["error"].is_null(), "{command}: {}", message["error"]["desc"]);
            if let Some(reply) = message.get("return") {
                return Ok(reply.clone());
            }
        }
        bail!("QEMU has ended during {command}")
    }

    async fn leave_out_memory(&mut self) -> Result<()> {
        let capabilities = json!({"capabilities": [{"capability": "x-ignore-shared", "state": true}]});
        self.call("migrate-set-capabilities", capabilities).await.map(drop)
    }

    async fn migrate(&mut self, command: &str) -> Result<()> {
        self.call(command, json!({"uri": format!("file:{SNAPSHOT_STATE}")})).await?;
        poll("QEMU's migration", async || {
            let progress = self.call("query-migrate", json!({})).await?;
            ensure!(progress["status"] != "failed", "{command}: {}", progress["error-desc"]);
            Ok((progress["status"] == "completed").then_some(()))
        })
        .await
    }
}

impl Engine for Qemu {
    fn prepare_node() -> Result<()> {
        system::run(std::process::Command::new("modprobe").args(["--all", "vhost_vsock", "vhost_net"]))
    }

    async fn boot(directory: &Path, role: Role) -> Result<(Child, Self)> {
        if role == Role::Plain {
            return Self::spawn(directory, role, "memory-backend-ram", &[]).await;
        }
        File::create(directory.join(SOURCE_MEMORY))?.set_len(SIZE.memory)?;
        let memory = format!("memory-backend-file,mem-path={SOURCE_MEMORY},align=2M,share=on");
        Self::spawn(directory, role, &memory, &[]).await
    }

    async fn prepare_snapshot(&mut self) -> Result<()> {
        self.leave_out_memory().await?;
        self.snapshot().await
    }

    async fn snapshot(&mut self) -> Result<()> {
        self.call("stop", json!({})).await?;
        self.migrate("migrate").await?;
        let mut copy = std::process::Command::new("cp");
        system::run(copy.args([SOURCE_MEMORY, SNAPSHOT_MEMORY]).current_dir(&self.directory))?;
        self.call("cont", json!({})).await.map(drop)
    }

    async fn restore(directory: &Path, role: Role) -> Result<(Child, Self)> {
        let memory = format!("memory-backend-file,mem-path={SNAPSHOT_MEMORY},align=2M,share=off");
        let (process, mut clone) = Self::spawn(directory, role, &memory, &["-incoming", "defer"]).await?;
        clone.leave_out_memory().await?;
        clone.migrate("migrate-incoming").await?;
        clone.call("cont", json!({})).await?;
        Ok((process, clone))
    }

    async fn dial(&self) -> Result<UnixStream> {
        let address = VsockAddr::new(self.cid, VSOCK_PORT);
        let connected = tokio::task::spawn_blocking(move || {
            let socket = socket(AddressFamily::Vsock, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
            connect(socket.as_raw_fd(), &address).map(|()| socket)
        });
        // The agent's client only reads and writes, which is the same for every kind of stream socket.
        let stream = std::os::unix::net::UnixStream::from(connected.await??);
        stream.set_nonblocking(true)?;
        stream.try_into().context("cannot watch the vsock connection")
    }
}
