//! What users write to tiffin: a closed, typed list of annotations, and the Snapshot resource.

mod annotations;
pub mod duration;
mod key;
mod pod;
pub mod snapshot;

pub use annotations::{Annotations, Capabilities, Error, Start, plain_name};
pub use key::Key;
pub use pod::check_running;
pub use snapshot::Snapshot;

/// A cluster may have further classes, such as `tiffin-large`, for another overhead or another network.
pub fn is_runtime_class(name: &str) -> bool {
    name == "tiffin" || name.starts_with("tiffin-")
}
