//! What users write to tiffin: a closed, typed list of annotations.

mod annotations;
mod key;

pub use annotations::{Annotations, Capabilities, Error};
pub use key::Key;

/// The name of the RuntimeClass.
pub const RUNTIME_CLASS: &str = "tiffin";
