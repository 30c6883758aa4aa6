//! Brings the tap up, and routes marked packets to it.

use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::net::if_::if_nametoindex;

use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::tap::NAME as TAP;

/// The mark of the guest's packets. With it, the pod's addresses lead to the guest, not to the namespace.
pub const FOR_GUEST: u32 = 1;
const GUEST_TABLE: u8 = 100;

pub fn connect(interface: &Interface) -> Result<()> {
    let network = &interface.network;
    let mut families: Vec<_> = network.addresses.iter().map(|(address, _)| family(address)).collect();
    families.dedup();
    configure_kernel(families.contains(&AddressFamily::Inet6))?;

    let netlink = Netlink::open()?;
    let tap = if_nametoindex(TAP).context("the tap has gone")?;
    netlink.change(bring_up(tap, interface)).context("cannot bring the tap up")?;
    for &(address, _) in &network.addresses {
        netlink.create(route(address, tap)).with_context(|| format!("cannot route {address} to the tap"))?;
    }
    families.into_iter().try_for_each(|family| precede_local_delivery(&netlink, family)).context("cannot add a rule")
}

fn configure_kernel(ipv6: bool) -> Result<()> {
    let set = |name: &str, value: &str| {
        std::fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set net/{name}"))
    };
    set("ipv4/ip_forward", "1")?;
    // The guest sends from an address that is local here. The packet rules check its sources instead.
    set(&format!("ipv4/conf/{TAP}/accept_local"), "1")?;
    set(&format!("ipv4/conf/{TAP}/rp_filter"), "0")?;
    set("ipv4/conf/all/rp_filter", "0")?;
    // A reset or an ICMP error takes the mark of the packet that it refuses, and so finds the guest.
    set("ipv4/fwmark_reflect", "1")?;
    if ipv6 {
        set("ipv6/conf/all/forwarding", "1")?;
        set("ipv6/fwmark_reflect", "1")?;
        set(&format!("ipv6/conf/{TAP}/disable_ipv6"), "0")?;
        set(&format!("ipv6/conf/{TAP}/addr_gen_mode"), "1")
    } else {
        // Only spares the guest some multicast, and the kernel may have no IPv6 at all.
        set(&format!("ipv6/conf/{TAP}/disable_ipv6"), "1").or(Ok(()))
    }
}

fn family(address: &IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn bring_up(tap: u32, interface: &Interface) -> Message {
    let mut link = LinkMessage::default();
    link.header.index = tap;
    link.header.flags = LinkFlags::Up | LinkFlags::Noarp;
    link.header.change_mask = link.header.flags;
    link.attributes = vec![LinkAttribute::Address(interface.network.mac.into()), LinkAttribute::Mtu(interface.mtu)];
    Message::SetLink(link)
}

fn route(address: IpAddr, tap: u32) -> Message {
    let mut route = RouteMessage::default();
    route.header.address_family = family(&address);
    route.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
    route.header.table = GUEST_TABLE;
    route.header.protocol = RouteProtocol::Static;
    route.header.kind = RouteType::Unicast;
    route.attributes = vec![RouteAttribute::Destination(address.into()), RouteAttribute::Oif(tap)];
    Message::NewRoute(route)
}

/// Nothing can come before the kernel's rule for local addresses, so that rule moves back.
fn precede_local_delivery(netlink: &Netlink, family: AddressFamily) -> Result<()> {
    let rule = |priority, table, mark: Option<u32>| {
        let mut rule = RuleMessage::default();
        rule.header.family = family;
        rule.header.table = table;
        rule.header.action = RuleAction::ToTable;
        rule.attributes.push(RuleAttribute::Priority(priority));
        rule.attributes.extend(mark.map(RuleAttribute::FwMark));
        rule
    };
    netlink.create(Message::NewRule(rule(1, GUEST_TABLE, Some(FOR_GUEST))))?;
    netlink.create(Message::NewRule(rule(2, libc::RT_TABLE_LOCAL, None)))?;
    netlink.change(Message::DelRule(rule(0, libc::RT_TABLE_LOCAL, None)))
}
