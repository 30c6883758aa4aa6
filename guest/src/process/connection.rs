//! A connection to a port of the guest's loopback, for `kubectl port-forward`.
//!
//! The host sees it as a process. An empty chunk of output says that the server has stopped sending,
//! and the exit comes once both sides have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use tiffin_proto::guest::{Answer, Event, Exit, Output};

use super::flow::Flow;
use super::stdio::Stdio;
use crate::host::Host;

/// Dropping it before its end resets it, so that the server does not take half a request for a whole one.
pub struct Connection {
    socket: TcpStream,
    /// Until the server has been reached.
    dialling: Option<SocketAddr>,
    pub flow: Flow,
    client_done: bool,
    server_done: bool,
}

impl Connection {
    pub fn open(id: u64, port: u16) -> Result<Self> {
        let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port);
        let (socket, flow) = (dial(address)?, Flow::new(id, Stdio::default()));
        Ok(Self { socket, dialling: Some(address), flow, client_done: false, server_done: false })
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let dialling = self.dialling.map(|_| PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT));
        self.flow.interests().chain(dialling)
    }

    pub fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        let (Some(address), Some(id)) = (self.dialling, self.flow.id()) else {
            return self.flow.pump(ready, buffer, host);
        };
        if ready.contains(&self.socket.as_raw_fd()) {
            match self.take_outcome(address) {
                Ok(()) if self.dialling.is_some() => {}
                Ok(()) => host.answer(id, Ok(Answer::Nothing)),
                Err(error) => {
                    self.flow.detach();
                    host.answer(id, Err(error));
                }
            }
        }
    }

    /// Passes on that a side has stopped sending, and says whether nothing is left to do.
    pub fn finish(&mut self, host: &mut Host) -> bool {
        let Some(id) = self.flow.id() else { return true };
        if self.dialling.is_some() {
            return false;
        }
        if !self.client_done && self.flow.stdio.input.is_none() {
            self.client_done = true;
            // The server may have gone already.
            let _ = self.socket.shutdown(Shutdown::Write);
        }
        if !self.server_done && !self.flow.has_output() {
            self.server_done = true;
            host.send(id, Event::Output(Output::Stdout(Vec::new())));
        }
        if self.is_over() {
            host.send(id, Event::Output(Output::Exit(Exit { code: 0, oom_killed: false })));
        }
        self.is_over()
    }

    fn is_over(&self) -> bool {
        self.client_done && self.server_done
    }

    fn take_outcome(&mut self, address: SocketAddr) -> Result<()> {
        match (self.socket.take_error()?, address.ip()) {
            (None, _) => (self.flow.stdio, self.dialling) = (Stdio::duplex(self.socket.as_fd(), true)?, None),
            (Some(_), IpAddr::V4(_)) => {
                let next = SocketAddr::new(Ipv6Addr::LOCALHOST.into(), address.port());
                (self.socket, self.dialling) = (dial(next)?, Some(next));
            }
            (Some(error), IpAddr::V6(_)) => {
                return Err(error)
                    .with_context(|| format!("cannot connect to localhost:{} in the pod", address.port()));
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_over() {
            let _ = socket::setsockopt(&self.socket, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
        }
    }
}

/// The socket becomes writable when the outcome is known.
fn dial(address: SocketAddr) -> Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    socket::setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
    match socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error).with_context(|| format!("cannot connect to {address} in the pod")),
    }
}
