//! Drives a VM from the host, with two operations: [`Vm::freeze`] and [`Frozen::thaw`].
//!
//! Starting a pod is the thaw of a template; forking one is a freeze and a thaw. A [`snapshot`] stores a frozen state.

pub mod agent;
mod cgroup;
mod disks;
mod files;
mod frozen;
mod install;
mod monitor;
mod running;
pub mod snapshot;
mod survey;
mod template;

pub use cgroup::Cgroup;
pub use files::{console_tail, read_only};
pub use frozen::{Frozen, Home};
pub use install::Install;
pub use running::{Insistence, Vm};
pub use template::{build_settled_template, build_template, format_disk};
pub use tiffin_proto::monitor::{Parcel, Size, Template};

pub fn random<const BYTES: usize>() -> anyhow::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
