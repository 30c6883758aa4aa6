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
//! use no ARP, so a guest holds no gateway or neighbour that a fork would make stale.

mod interface;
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
use tokio::sync::{Mutex, oneshot};

use crate::interface::Interface;
use crate::netlink::Netlink;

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
    /// `None` while the tap is down.
    policy: Arc<Mutex<Option<Policy>>>,
}

impl Link {
    /// Makes a tap in a namespace that the CNI has set up. It carries nothing until [`Link::connect`].
    pub async fn open(netns: &Path) -> Result<Self> {
        let failed = || format!("cannot make a tap in the network namespace {}", netns.display());
        let namespace = Arc::new(File::open(netns).with_context(failed)?);
        let open = || Ok((Interface::find(&Netlink::open()?)?, tap::create()?));
        let (interface, tap) = inside(&namespace, open).await.with_context(failed)?;
        Ok(Self { namespace, interface, tap, policy: Arc::default() })
    }

    /// Non-blocking, with virtio headers. A write fails with `EIO` until the link is connected.
    pub fn tap(&self) -> Fd {
        self.tap.clone()
    }

    pub fn network(&self) -> Network {
        self.interface.network.clone()
    }

    /// Puts `policy` in force, and only then lets packets flow. A later call swaps the policy
    /// atomically, for open connections too.
    pub async fn connect(&self, policy: Policy) -> Result<()> {
        let mut current = self.policy.clone().lock_owned().await;
        if *current == Some(policy) {
            return Ok(());
        }
        let interface = self.interface.clone();
        let connect = move || {
            if current.is_some() {
                rules::replace(policy)?;
            } else {
                rules::install(&interface, policy)?;
                routing::connect(&interface)?;
            }
            *current = Some(policy);
            Ok(())
        };
        inside(&self.namespace, connect).await.context("cannot connect the pod's network")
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
