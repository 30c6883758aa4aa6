//! What one shim asks of another. Each request is answered by a `Reply` of the type that it names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Fd;
use crate::monitor::Parcel;
use crate::node::Declared;

/// Holds each pod's socket. Only root may enter.
pub const DIRECTORY: &str = "/run/tiffin/pods";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Gives a [`Forked`]. The fields are known for pods in the API.
    Fork {
        /// The source that is meant, among pods that have had its name.
        uid: Option<String>,
        /// The clone's containers, which have to match the source's.
        containers: Option<Vec<Declared>>,
        /// The writable volumes that the clone has agreed to share.
        share_volumes: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forked {
    pub parcel: Parcel,
    pub inheritance: Inheritance,
    /// The state of the file server, if the source has one.
    pub files: Option<Fd>,
}

/// The containers in a frozen state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inheritance {
    pub containers: Vec<Record>,
    /// The names of those that the source's spec did not declare at its start: ephemeral ones.
    pub strays: Vec<String>,
}

/// How a container was first started, in this pod or in an ancestor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// From the pod's spec. Absent for a pod that was made through the CRI alone.
    pub declared: Option<Declared>,
    /// From the runtime spec, where the image's defaults and the variables are filled in.
    pub observed: Declared,
    /// A digest of each variable's value.
    pub env: BTreeMap<String, u64>,
    /// An init container that has run to its end, and is no longer in the guest.
    pub finished: bool,
    /// The termination message of such a one.
    #[serde(with = "serde_bytes")]
    pub message: Vec<u8>,
}
