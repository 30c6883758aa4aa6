//! Keeps the state of upstream's Sandboxes between their pods.
//!
//! A suspended state is a Snapshot that carries its Sandbox's uid. The pod's shim holds the frozen state, and keeps the
//! pod from ending, until that is stored. So nothing here is remembered, and each step can be repeated.

mod resume;
mod suspend;

pub use self::resume::{Pick, pick, spend};
pub use self::suspend::{keeps_state, suspend};
