//! What users write to tiffin: a closed, typed list of annotations.

mod annotations;
mod key;

pub use annotations::{Annotations, Capabilities, Error};
pub use key::Key;

/// A cluster may have further classes, such as `tiffin-large`, for another overhead or another network.
pub fn is_runtime_class(name: &str) -> bool {
    name == "tiffin" || name.starts_with("tiffin-")
}
