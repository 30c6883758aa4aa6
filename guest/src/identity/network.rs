//! The pod's one interface, a point-to-point link to the host.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use nix::sys::socket::SockProtocol;
use tiffin_proto::guest::Network;

use super::netlink::{Message, Netlink};
use super::set_sysctl;
use super::sockets::Sockets;

const REPLACE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

pub struct Interface {
    routing: Netlink,
    sockets: Sockets,
    /// None if the machine has no network card.
    index: Option<u32>,
    current: Option<Network>,
}

impl Interface {
    /// Brings the links up, with no address on the outer one and nothing that makes it speak unasked.
    pub fn prepare() -> Result<Self> {
        let routing = Netlink::open(SockProtocol::NetlinkRoute)?;
        routing.request(link(if_nametoindex("lo")?, libc::IFF_UP))?;
        let index = if_nametoindex("eth0").ok();
        if let Some(index) = index {
            for (name, value) in [("addr_gen_mode", "1"), ("accept_ra", "0"), ("accept_dad", "0")] {
                set_sysctl(&format!("net.ipv6.conf.eth0.{name}"), value)?;
            }
            // The host's ICMP errors, such as "no route", come from the pod's own address.
            set_sysctl("net.ipv4.conf.eth0.accept_local", "1")?;
            routing.request(link(index, libc::IFF_UP | libc::IFF_NOARP))?;
        }
        Ok(Self { routing, sockets: Sockets::open()?, index, current: None })
    }

    pub fn replace(&mut self, network: Option<Network>) -> Result<()> {
        if let (Some(index), Some(old)) = (self.index, self.current.take()) {
            for &(ip, prefix) in &old.addresses {
                // A privileged workload may have removed them itself.
                let _ = self.routing.request(default_route(libc::RTM_DELROUTE, 0, index, ip));
                let _ = self.routing.request(address(libc::RTM_DELADDR, 0, index, ip, prefix));
            }
            // Only now, with no route out: a reset that reached a peer would end the source's connection too.
            self.sockets.reset_outside_connections().context("cannot reset inherited connections")?;
        }
        let Some(new) = network else { return Ok(()) };
        let index = self.index.context("the guest has no network card")?;
        let link = link(index, 0).with(libc::IFLA_ADDRESS, &new.mac).with(libc::IFLA_MTU, &new.mtu.to_ne_bytes());
        self.routing.request(link).with_context(|| format!("cannot take MAC {:02x?} and MTU {}", new.mac, new.mtu))?;
        for &(ip, prefix) in &self.current.insert(new).addresses {
            self.routing
                .request(address(libc::RTM_NEWADDR, REPLACE, index, ip, prefix))
                .and_then(|_| self.routing.request(default_route(libc::RTM_NEWROUTE, REPLACE, index, ip)))
                .with_context(|| format!("cannot take the address {ip}/{prefix}"))?;
        }
        Ok(())
    }
}

/// An `ifinfomsg` that sets these flags.
fn link(index: u32, flags: i32) -> Message {
    let body = [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()];
    Message::new(libc::RTM_SETLINK, 0, body.as_flattened())
}

/// An `ifaddrmsg`.
fn address(kind: u16, flags: i32, index: u32, ip: IpAddr, prefix: u8) -> Message {
    let body = [[family(ip), prefix, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()];
    let message = Message::new(kind, flags, body.as_flattened()).with(libc::IFA_FLAGS, &ADDRESS_FLAGS.to_ne_bytes());
    match ip {
        IpAddr::V4(ip) => message.with(libc::IFA_LOCAL, &ip.octets()),
        IpAddr::V6(ip) => message.with(libc::IFA_LOCAL, &ip.octets()),
    }
}

/// Nobody else is on the link, and the default route serves the subnet as well.
const ADDRESS_FLAGS: u32 = libc::IFA_F_NODAD | libc::IFA_F_NOPREFIXROUTE;

/// An `rtmsg` for the family of `ip`, with no gateway.
fn default_route(kind: u16, flags: i32, index: u32, ip: IpAddr) -> Message {
    let route = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
    let body = [[family(ip), 0, 0, 0], route, [0; 4]];
    Message::new(kind, flags, body.as_flattened()).with(libc::RTA_OIF, &index.to_ne_bytes())
}

fn family(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
