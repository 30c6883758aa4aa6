//! The protocols between the parts.
