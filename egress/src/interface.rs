//! Reads what the CNI has set up.

use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::LinkAttribute;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use tiffin_proto::guest::Network;

use crate::netlink::Netlink;

/// The items of a list that are of one enum variant.
macro_rules! each {
    ($variant:path, $list:expr) => {
        $list.iter().filter_map(|item| if let $variant(inner) = item { Some(inner) } else { None })
    };
}

/// The pod's interface: the one with the default route, or else the first with an address.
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
        let routes_by = |index| each!(Message::NewRoute, routes).filter(move |route| device(route) == Some(index));
        let is_default = |index: &u32| routes_by(*index).any(|route| route.header.destination_prefix_length == 0);
        let candidates = || addresses().map(|address| address.header.index);
        let index = candidates().find(is_default).or(candidates().next()).context("no interface has an address")?;

        let link = each!(Message::NewLink, links).find(|link| link.header.index == index);
        let link = &link.context("the interface has gone")?.attributes;
        let mac = each!(LinkAttribute::Address, link).find_map(|mac| mac.as_slice().try_into().ok());
        let mtu = *each!(LinkAttribute::Mtu, link).next().context("the pod's interface has no MTU")?;
        let network = Network {
            mac: mac.context("the pod's interface is not an Ethernet device")?,
            mtu: routes_by(index).filter_map(route_mtu).fold(mtu, u32::min),
            addresses: addresses().filter(|address| address.header.index == index).filter_map(own_address).collect(),
        };
        Ok(Self { index, mtu, network })
    }
}

fn device(route: &RouteMessage) -> Option<u32> {
    each!(RouteAttribute::Oif, route.attributes).copied().next()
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
