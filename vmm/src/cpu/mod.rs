//! Virtual CPUs: what they offer, their state, and the threads that run them.

mod cpuid;
mod state;
mod thread;

pub use state::{Vcpu, VcpuState};
pub use thread::VcpuThread;

pub const MAX_VCPUS: u8 = 32;
