//! What a clone's shim or the daemon asks of a shim. Each request is answered by a `Reply` of a [`Bequest`].

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Fd;
use crate::channel::Channel;
use crate::monitor::{Parcel, Template};
use crate::node::Declared;

/// Holds each pod's socket. Only root may enter.
pub const DIRECTORY: &str = "/run/tiffin/pods";
pub const SOCKET: &str = "socket";
/// Within the two minutes that the kubelet gives a sandbox.
pub const DEADLINE: Duration = Duration::from_secs(100);

/// The link to the directory of the newest sandbox with this name.
pub fn link(root: &Path, namespace: &str, name: &str) -> PathBuf {
    root.join(hex::encode(&Sha256::digest(format!("{namespace}/{name}"))[..16]))
}

/// Whether a pod of this name has a shim on this node.
pub fn is_present(namespace: &str, name: &str) -> bool {
    link(Path::new(DIRECTORY), namespace, name).exists()
}

/// Gives the channel too.
pub async fn ask(namespace: &str, name: &str, request: &Request) -> io::Result<(Bequest, Channel)> {
    let mut channel = match Channel::connect(&link(Path::new(DIRECTORY), namespace, name).join(SOCKET)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            return Err(io::Error::other("it is not running under tiffin on this node"));
        }
        connected => connected?,
    };
    let answer = tokio::time::timeout(DEADLINE, channel.call(request)).await;
    Ok((answer.map_err(|_| io::Error::other("its shim does not answer"))??, channel))
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The fields are known for pods in the API.
    Fork {
        /// The source that is meant, among pods that have had its name.
        uid: Option<String>,
        /// The clone's containers, which have to match the source's.
        containers: Option<Vec<Declared>>,
        /// The writable volumes that the clone has agreed to share.
        share_volumes: Vec<String>,
    },
    /// The shim keeps the channel open for as long as its pod lives.
    Snapshot { uid: String, containers: Choice },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Choice {
    /// All of the pod's spec, which have to run or to have done their part.
    Declared,
    /// For forensics: those that run, even in a guest that does not answer.
    Running,
    /// Those that run, or are held since the pod's start.
    Living,
    /// These, which have to run.
    Named(Vec<String>),
}

/// All that a pod takes over from another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bequest {
    pub machine: Machine,
    pub inheritance: Inheritance,
    /// The state of the file server, if the source has one.
    pub files: Option<Fd>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Machine {
    Frozen(Parcel),
    Stored(Template),
}

/// The containers in a frozen state. Snapshots store this, so a field can only be added, with a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    pub containers: Vec<Record>,
    /// The names of others in the guest, such as ephemeral ones.
    pub strays: Vec<String>,
    /// The node's volumes that they use, by name, each with whether it is writable.
    pub volumes: BTreeMap<String, bool>,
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
