//! Catches what is dialled on the namespace's loopback, as containerd does for a port forward.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream};

/// Connections to any TCP port of 127.0.0.1 in the pod's network namespace, once the link is connected.
/// containerd tries `::1` only when that address refuses, which it never does.
#[derive(Clone)]
pub struct Loopback {
    listener: Arc<TcpListener>,
    pub(crate) port: u16,
}

impl Loopback {
    /// The connection, and the port that was dialled.
    pub async fn accept(&self) -> Result<(TcpStream, u16)> {
        let (stream, _) = self.listener.accept().await.context("cannot accept on the pod's loopback")?;
        let port = stream.local_addr()?.port();
        Ok((stream, port))
    }

    pub(crate) fn new(listener: std::net::TcpListener) -> Result<Self> {
        Ok(Self { port: listener.local_addr()?.port(), listener: Arc::new(TcpListener::from_std(listener)?) })
    }
}

/// Listens in the calling thread's network namespace.
pub fn listen() -> nix::Result<std::net::TcpListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None)?;
    setsockopt(&listener, sockopt::IpTransparent, &true)?;
    // The address alone is no guard: a namespace inherits the node's `route_localnet`, which kube-proxy may set.
    setsockopt(&listener, sockopt::BindToDevice, &"lo".into())?;
    socket::bind(listener.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}
