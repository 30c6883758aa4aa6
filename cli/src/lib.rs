//! tiffin's kubectl plugins. They act as the user, through the API server alone.

mod carrier;
pub mod commands;
mod exec;
mod names;
mod pod;
mod screen;
mod session;
mod wait;

pub use crate::session::{Flags, run};
