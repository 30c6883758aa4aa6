//! Firecracker, with diff snapshots that are written straight onto their base.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use memmap2::MmapOptions;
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
use crate::node::FIRECRACKER;

const VSOCK: &str = "vsock";

pub struct Firecracker {
    directory: PathBuf,
    api: SendRequest<String>,
}

impl Firecracker {
    async fn spawn(directory: &Path, args: &[&str]) -> Result<(Child, Self)> {
        let mut command = Command::new(FIRECRACKER);
        command.args(["--api-sock", API, "--level", "Error"]).args(args);
        let mut process = spawn(&mut command, directory)?;
        let socket = directory.join(API);
        let stream = await_socket(&mut process, async || Ok(UnixStream::connect(&socket).await?)).await?;
        let (api, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok((process, Self { directory: directory.into(), api }))
    }

    async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<()> {
        let request = Request::builder().method(method).uri(path).body(body.to_string())?;
        self.api.ready().await?;
        let (head, body) = self.api.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{path}: {}", String::from_utf8_lossy(&body));
        Ok(())
    }
}

impl Engine for Firecracker {
    async fn boot(directory: &Path, role: Role) -> Result<(Child, Self)> {
        let install = install();
        let drive = |id, path, read_only| json!({"drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only});
        let card = (role == Role::Worker).then(|| json!({"iface_id": "eth0", "host_dev_name": TAP}));
        let config = json!({
            "boot-source": {
                "kernel_image_path": install.kernel,
                "initrd_path": install.initrd,
                "boot_args": KERNEL_ARGUMENTS,
            },
            "machine-config": {
                "vcpu_count": SIZE.vcpus,
                "mem_size_mib": SIZE.memory >> 20,
                "track_dirty_pages": role == Role::Source,
            },
            "drives": [drive("disk", DISK, false), drive("image", IMAGE, true)],
            "network-interfaces": card.as_slice(),
            "vsock": {"guest_cid": 3, "uds_path": VSOCK},
        });
        fs::write(directory.join("config"), config.to_string())?;
        Self::spawn(directory, &["--config-file", "config"]).await
    }

    /// The first diff of a booted VM is a whole snapshot. So is every diff of one that tracks no dirty pages.
    async fn prepare_snapshot(&mut self) -> Result<()> {
        allocate(&self.directory.join(SNAPSHOT_MEMORY))?;
        self.snapshot().await
    }

    async fn snapshot(&mut self) -> Result<()> {
        let diff = json!({"snapshot_type": "Diff", "snapshot_path": SNAPSHOT_STATE, "mem_file_path": SNAPSHOT_MEMORY});
        self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await?;
        self.call(Method::PUT, "/snapshot/create", diff).await?;
        self.call(Method::PATCH, "/vm", json!({"state": "Resumed"})).await
    }

    async fn restore(directory: &Path, _: Role) -> Result<(Child, Self)> {
        let (process, mut clone) = Self::spawn(directory, &[]).await?;
        let load = json!({
            "snapshot_path": SNAPSHOT_STATE,
            "mem_backend": {"backend_type": "File", "backend_path": SNAPSHOT_MEMORY},
            "resume_vm": true,
        });
        clone.call(Method::PUT, "/snapshot/load", load).await?;
        Ok((process, clone))
    }

    async fn dial(&self) -> Result<UnixStream> {
        let mut stream = BufReader::new(UnixStream::connect(self.directory.join(VSOCK)).await?);
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        let mut reply = String::new();
        stream.read_line(&mut reply).await?;
        ensure!(reply.starts_with("OK "), "the guest does not listen");
        // The agent never speaks first, so nothing is left in the buffer.
        Ok(stream.into_inner())
    }
}

/// Makes a file of zeros with all its pages in place, so that a snapshot has only to copy.
fn allocate(path: &Path) -> Result<()> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    file.set_len(SIZE.memory)?;
    // SAFETY: the mapping is never read, so it does not matter who changes the file.
    unsafe { MmapOptions::new().populate().map(&file) }?;
    Ok(())
}
