//! The protocols between tiffin's parts.
//!
//! Every message is MessagePack with named fields, so a field with a default can be added without
//! breaking an older peer. Parts on one node talk over a [`channel`], which also carries descriptors.

pub mod builtin;
pub mod channel;
mod fd;
pub mod guest;
pub mod inheritance;
pub mod monitor;
pub mod node;
pub mod shim;
pub mod sparse;

pub use fd::Fd;
