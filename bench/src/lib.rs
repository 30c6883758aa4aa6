//! Measures tiffin beside its peers. `docs/performance.md` gives the method.
//!
//! [`rows`] and [`pods`] run under `hack/lab run`. What has to be timed on the node is sent there as a
//! [`job::Job`], through [`remote`] to [`node`].

pub mod job;
pub mod node;
pub mod pods;
pub mod remote;
pub mod report;
pub mod rows;
mod sandboxes;
