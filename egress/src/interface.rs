//! Reads what the CNI has set up.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use tiffin_proto::guest::Network;

use crate::netlink::Netlink;

/// The items of a list that are of one enum variant.
macro_rules! each {
    ($variant:path, $list:expr) => {
        $list.iter().filter_map(|item| if let $variant(inner) = item { Some(inner) } else { None })
    };
}

/// The pod's one interface.
#[derive(Clone)]
pub struct Interface {
    pub index: u32,
    /// The device's own, which bounds what comes in. The guest's also heeds the routes'.
    pub mtu: u32,
    pub network: Network,
}

impl Interface {
    pub fn find(netlink: &Netlink) -> Result<Self> {
        let addresses = netlink.list(Message::GetAddress(Default::default())).context("cannot list addresses")?;
        let routes = netlink.list(Message::GetRoute(Default::default())).context("cannot list routes")?;
        let links = netlink.list(Message::GetLink(Default::default())).context("cannot list interfaces")?;

        let addresses = || each!(Message::NewAddress, addresses).filter(|it| it.header.scope == AddressScope::Universe);
        let addresses_of = |index| addresses().filter(move |address| address.header.index == index);
        // Tunnel modules put a device in every namespace, which is down and has no address.
        let in_use = |link: &&LinkMessage| {
            let (flags, index) = (link.header.flags, link.header.index);
            !flags.contains(LinkFlags::Loopback) && (flags.contains(LinkFlags::Up) || addresses_of(index).count() > 0)
        };
        let (index, link) = match each!(Message::NewLink, links).filter(in_use).collect::<Vec<_>>().as_slice() {
            [link] if addresses_of(link.header.index).count() > 0 => (link.header.index, &link.attributes),
            [] | [_] => bail!("no interface has an address"),
            links => {
                let names = links.iter().flat_map(|link| each!(LinkAttribute::IfName, link.attributes).cloned());
                let names = names.collect::<Vec<_>>().join(", ");
                bail!("the CNI gave the pod several network interfaces ({names}), and tiffin supports only one")
            }
        };

        let mac = each!(LinkAttribute::Address, link).find_map(|mac| mac.as_slice().try_into().ok());
        let mtu = *each!(LinkAttribute::Mtu, link).next().context("the pod's interface has no MTU")?;
        let network = Network {
            mac: mac.context("the pod's interface is not an Ethernet device")?,
            mtu: each!(Message::NewRoute, routes).filter_map(route_mtu).fold(mtu, u32::min),
            addresses: addresses_of(index).filter_map(own_address).collect(),
        };
        Ok(Self { index, mtu, network })
    }
}

fn route_mtu(route: &RouteMessage) -> Option<u32> {
    let metrics = each!(RouteAttribute::Metrics, route.attributes).next()?;
    each!(RouteMetric::Mtu, metrics).copied().next()
}

/// Where both are given, `Address` is the peer's.
fn own_address(message: &AddressMessage) -> Option<(IpAddr, u8)> {
    let local = each!(AddressAttribute::Local, message.attributes);
    let address = local.chain(each!(AddressAttribute::Address, message.attributes)).next()?;
    Some((*address, message.header.prefix_len))
}
