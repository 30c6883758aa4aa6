//! A proxy between the kubelet and containerd. It answers the checkpoint and restore calls for tiffin's pods, and
//! forwards all else.
//!
//! It keeps nothing between calls, so it can restart at any time.

mod call;
mod checkpoint;
mod containerd;
mod daemon;
mod forward;
mod messages;
mod record;
mod restore;
mod server;

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sys::stat::{Mode, umask};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::server::Proxy;

/// tiffin's CRI proxy. It adds CheckpointContainer, CheckpointPod and RestorePod to containerd.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The socket for the kubelet. Only this process's user can use it.
    #[arg(long, value_name = "SOCKET", default_value = "/run/tiffin/cri.sock", value_parser = socket_path)]
    listen: PathBuf,
    /// containerd's socket.
    #[arg(long, value_name = "SOCKET", default_value = "/run/containerd/containerd.sock", value_parser = socket_path)]
    containerd: PathBuf,
}

// With one thread, a forwarded call wakes no other.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { listen, containerd } = Arguments::parse();
    ensure!(listen != containerd, "--listen and --containerd are both {}", listen.display());
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let proxy = Proxy::new(&containerd)?;
    let listener = bind(&listen).with_context(|| format!("cannot listen on {}", listen.display()))?;
    tokio::select! {
        () = proxy.serve(listener) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    proxy.finish().await;
    Ok(())
}

/// Also takes the form that the kubelet and crictl do.
fn socket_path(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text.strip_prefix("unix://").unwrap_or(text))
}

/// Replaces only a socket that an earlier process has left.
fn bind(path: &Path) -> Result<UnixListener> {
    fs::create_dir_all(path.parent().context("it is a directory")?)?;
    if let Ok(present) = fs::symlink_metadata(path) {
        ensure!(present.file_type().is_socket(), "it exists, and is not a socket");
        ensure!(UnixStream::connect(path).is_err(), "another process listens there");
        fs::remove_file(path)?;
    }
    Ok(UnixListener::bind(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_dead_socket_is_replaced() {
        let home = tempfile::tempdir().unwrap();
        let path = socket_path(&format!("unix://{}/new/cri.sock", home.path().display())).unwrap();
        let first = bind(&path).unwrap();
        assert!(bind(&path).unwrap_err().to_string().contains("another process"));
        drop(first);
        bind(&path).unwrap();

        let file = home.path().join("file");
        fs::write(&file, "").unwrap();
        assert!(bind(&file).unwrap_err().to_string().contains("not a socket"));
    }
}
