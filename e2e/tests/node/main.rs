//! Tests that run as root on a node, below containerd and the kubelet, where a fork costs little.

mod barrier;
mod cri;
mod devices;
mod family;
mod machine;
mod snapshots;
mod world;
