//! What users write to tiffin: a closed, typed list of annotations, the Snapshot resource, and those of others that it serves.

mod annotations;
pub mod duration;
pub mod gke;
mod key;
mod pod;
pub mod sandbox;
pub mod snapshot;

pub use annotations::{Annotations, Capabilities, Error, Start, plain_name};
pub use key::Key;
pub use pod::check_running;
pub use sandbox::Sandbox;
pub use snapshot::Snapshot;

/// A cluster may have further classes, such as `tiffin-large`, for another overhead or another network.
pub fn is_runtime_class(name: &str) -> bool {
    name == "tiffin" || name.starts_with("tiffin-")
}
