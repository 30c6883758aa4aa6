//! Drives a VM from the host, with two operations: [`Vm::freeze`] and [`Frozen::thaw`].
//!
//! Starting a pod is the thaw of a template; forking one is a freeze and a thaw.

pub mod agent;
mod cgroup;
mod disks;
mod files;
mod frozen;
mod install;
mod monitor;
mod running;
mod template;

pub use cgroup::Cgroup;
pub use files::{console_tail, read_only};
pub use frozen::{Frozen, Home};
pub use install::Install;
pub use running::Vm;
pub use template::{MAX_VCPUS, build_settled_template, build_template, format_disk};
pub use tiffin_proto::monitor::{Parcel, Size};
