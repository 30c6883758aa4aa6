//! The lab's addresses.

use std::net::Ipv4Addr;

/// The lab's own end of the bridge: the control plane, the tests and their mock servers.
pub const LAB_V4: &str = "10.77.0.1";
pub const LAB_V6: &str = "fd77::1";
pub const API_PORT: u16 = 6443;

pub const SERVICES: &str = "10.96.0.0/16";
pub const API_SERVICE: &str = "10.96.0.1";
/// Reserved: pods are told of it, and nothing answers there yet.
pub const CLUSTER_DNS: &str = "10.96.0.10";

pub const MAX_NODES: u8 = 9;

/// A node, numbered from 1.
#[derive(Clone, Copy)]
pub struct Node(pub u8);

impl Node {
    pub fn all(count: u8) -> impl Iterator<Item = Self> {
        (1..=count).map(Self)
    }

    pub fn name(self) -> String {
        format!("node-{}", self.0)
    }

    pub fn v4(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, 10 + self.0)
    }

    pub fn v6(self) -> String {
        format!("fd77::1{}", self.0)
    }

    pub fn mac(self) -> String {
        format!("52:54:00:77:00:1{}", self.0)
    }

    pub fn pods_v4(self) -> String {
        format!("10.244.{}.0/24", self.0)
    }

    pub fn pods_v6(self) -> String {
        format!("fd77:244:{}::/64", self.0)
    }
}
