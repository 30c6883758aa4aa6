//! Snapshots on a node's disk, and their archives. `docs/format.md` specifies both.
//!
//! A [`Store`] begins a [`Draft`], which is given parts and committed as a [`Snapshot`]. A [`Reader`] gives them back.

mod archive;
mod budget;
mod chunk;
mod description;
mod draft;
mod manifest;
mod namespace;
mod parallel;
mod part;
mod plan;
mod reader;
mod snapshot;
mod source;
mod store;

pub use archive::describe;
pub use budget::Budget;
pub use description::*;
pub use draft::Draft;
pub use part::Part;
pub use reader::Reader;
pub use snapshot::Snapshot;
pub use source::{Contents, Like, Source};
pub use store::Store;

pub const PAGE: u64 = 4096;
