//! Container images, pulled from the lab's registry.

mod conversion;
mod fidelity;
pub mod published;
mod setting;
