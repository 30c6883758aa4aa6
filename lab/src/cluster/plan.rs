//! The lab's addresses.

use std::net::Ipv4Addr;

/// The lab's own end of the bridge: the control plane, the tests and their mock servers.
pub const LAB_V4: &str = "10.77.0.1";
pub const LAB_V6: &str = "fd77::1";
pub const API_PORT: u16 = 6443;
pub const REGISTRY: &str = "10.77.0.1:5000";

pub const SERVICES_V4: &str = "10.96.0.0/16";
pub const SERVICES_V6: &str = "fd77:96::/112";
pub const API_SERVICE: &str = "10.96.0.1";
const CLUSTER_DNS: &str = "10.96.0.10";

/// Covers every [`PodNetwork`] of every node.
const ALL_PODS: &str = "10.244.0.0/15,fd77:244::/31";

pub const MAX_NODES: u8 = 9;

/// The CNI plugin that a pod is attached by, and the number in its addresses.
#[derive(Clone, Copy)]
pub enum PodNetwork {
    Bridge = 244,
    Ptp = 245,
}

/// Puts the lab's addresses in place of their `@NAMES@`.
pub fn fill(template: &str) -> String {
    template
        .replace("@LAB_V4@", LAB_V4)
        .replace("@LAB_V6@", LAB_V6)
        .replace("@API_PORT@", &API_PORT.to_string())
        .replace("@REGISTRY@", REGISTRY)
        .replace("@CLUSTER_DNS@", CLUSTER_DNS)
        .replace("@ALL_PODS@", ALL_PODS)
}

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

    pub fn pods_v4(self, network: PodNetwork) -> String {
        format!("10.{}.{}.0/24", network as u8, self.0)
    }

    pub fn pods_v6(self, network: PodNetwork) -> String {
        format!("fd77:{}:{}::/64", network as u8, self.0)
    }

    /// Like [`fill`], with the node's own addresses too.
    pub fn fill(self, template: &str) -> String {
        fill(template)
            .replace("@NAME@", &self.name())
            .replace("@NODE_V4@", &self.v4().to_string())
            .replace("@NODE_V6@", &self.v6())
            .replace("@PODS_V4@", &self.pods_v4(PodNetwork::Bridge))
            .replace("@PODS_V6@", &self.pods_v6(PodNetwork::Bridge))
            .replace("@PTP_PODS_V4@", &self.pods_v4(PodNetwork::Ptp))
            .replace("@PTP_PODS_V6@", &self.pods_v6(PodNetwork::Ptp))
    }
}
