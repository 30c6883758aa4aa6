//! Virtual CPUs: what they offer, their state, and the threads that run them.

mod cpuid;
mod needs;
mod state;
mod thread;

pub use state::{Vcpu, VcpuState};
pub use thread::VcpuThread;
