//! Runs containers in VMs on a node, below containerd and the kubelet, for tests and benchmarks.
//!
//! It makes the calls that the shim makes, with the installed monitor, kernel and agent.

mod image;
pub mod network;
mod sandbox;
mod shelf;

pub use image::{BUSYBOX, PYTHON, layers};
pub use sandbox::{CONTAINER, Sandbox, adopt, container, create, home, sh, start};
pub use shelf::Shelf;
use tiffin_vm::Install;

pub fn install() -> Install {
    Install::at(std::env::var_os("TIFFIN_INSTALL").unwrap_or("/opt/tiffin".into()))
}
