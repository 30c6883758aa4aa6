//! A pod's network link, and the rules for what may leave through it.
//!
//! ```text
//!         the pod's network namespace
//! CNI ── eth0 ── nftables, routing ── tap ── guest
//! ```
//!
//! The guest has the addresses of the CNI's interface, and the interface keeps them too, so the
//! namespace still answers ARP and can open connections of its own. Packets for the guest are marked
//! and routed to the tap ahead of local delivery. Both ends of the tap have the interface's MAC and
//! use no ARP, so a guest holds no gateway or neighbour that a fork would make stale. The guest has only a
//! default route, with the least MTU of the CNI's: the namespace's own routes and neighbours do the rest.

mod interface;
mod loopback;
mod netlink;
mod routing;
mod rules;
mod tap;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use tiffin_proto::Fd;
use tiffin_proto::guest::Network;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, oneshot};

use crate::interface::Interface;
pub use crate::loopback::Loopback;
use crate::netlink::Netlink;
pub use crate::tap::{NAME as TAP, create as create_tap};

/// What a guest may send, besides replies on connections that were opened from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Deny,
    /// Anything from the pod's own addresses.
    Unrestricted,
}

pub struct Link {
    namespace: Arc<File>,
    interface: Interface,
    tap: Fd,
    loopback: Loopback,
    /// `None` while the tap is down.
    policy: Arc<Mutex<Option<Policy>>>,
}

impl Link {
    /// Makes a tap in a namespace that the CNI has set up. It carries nothing until [`Link::connect`].
    pub async fn open(netns: &Path) -> Result<Self> {
        let failed = || format!("cannot link a guest to the network namespace {}", netns.display());
        let namespace = Arc::new(File::open(netns).with_context(failed)?);
        let open = || {
            let interface = Interface::find(&Netlink::open()?)?;
            Ok((interface, tap::create()?, loopback::listen().context("cannot listen on the loopback")?))
        };
        let (interface, tap, listener) = inside(&namespace, open).await.with_context(failed)?;
        Ok(Self { namespace, interface, tap, loopback: Loopback::new(listener)?, policy: Arc::default() })
    }

    /// Non-blocking, with virtio headers. A write fails with `EIO` until the link is connected.
    pub fn tap(&self) -> Fd {
        self.tap.clone()
    }

    pub fn network(&self) -> Network {
        self.interface.network.clone()
    }

    pub fn loopback(&self) -> Loopback {
        self.loopback.clone()
    }

    /// Puts `policy` in force, and only then lets packets flow. A later call swaps the policy
    /// atomically, for open connections too.
    pub async fn connect(&self, policy: Policy) -> Result<()> {
        let mut current = self.policy.clone().lock_owned().await;
        if *current == Some(policy) {
            return Ok(());
        }
        let (interface, loopback_port) = (self.interface.clone(), self.loopback.port);
        let connect = move || {
            if current.is_some() {
                rules::replace(policy)?;
            } else {
                rules::install(&interface, loopback_port, policy)?;
                routing::connect(&interface)?;
            }
            *current = Some(policy);
            Ok(())
        };
        inside(&self.namespace, connect).await.context("cannot connect the pod's network")
    }

    /// Connections from outside to this port of a connected link come to the listener, and no longer to the guest.
    pub async fn divert(&self, port: u16) -> Result<TcpListener> {
        let has_v6 = self.interface.network.addresses.iter().any(|(address, _)| address.is_ipv6());
        let divert = move || {
            let listener = std::net::TcpListener::bind((if has_v6 { "::" } else { "0.0.0.0" }, port))?;
            listener.set_nonblocking(true)?;
            rules::divert(Some(port)).map(|()| listener)
        };
        let listener =
            inside(&self.namespace, divert).await.with_context(|| format!("cannot listen on port {port}"))?;
        Ok(TcpListener::from_std(listener)?)
    }

    pub async fn end_diversion(&self) -> Result<()> {
        inside(&self.namespace, || rules::divert(None)).await
    }
}

/// Runs `work` on a thread that enters the network namespace, and ends with the work.
async fn inside<T: Send + 'static>(
    namespace: &Arc<File>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let namespace = namespace.clone();
    let (done, result) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        let entered = setns(&namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the namespace");
        let _ = done.send(entered.and_then(|()| work()));
    })?;
    let result = result.await;
    let _ = thread.join();
    result?
}
