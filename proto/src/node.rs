//! What a shim or the CRI proxy asks of its node's daemon. Each request is answered by a `Reply` of the type that it names.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Fd;
use crate::builtin::SnapshotRef;
use crate::monitor::{Size, Template};
use crate::shim::Bequest;

pub const SOCKET: &str = "/run/tiffin/node.sock";
/// For disk layers that are in no pod's directory. They have no names, so they go with their last user.
pub const DISK_DIRECTORY: &str = "/var/lib/tiffin/disks";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Decides how a pod starts. Gives an [`Admission`].
    Admit(Pod),
    /// Records that a pod's VM runs, so that it does not fork its source a second time. Gives `()`.
    Started { pod: PodRef },
    /// Gives the [`Size`] that a pod needs now. These limits of one container stand in for a pod outside the API.
    Resize { pod: PodRef, millicpus: u64, memory: u64 },
    /// Gives the layers for these directories of the overlayfs snapshotter, in their order.
    Layers(Vec<PathBuf>),
    /// Puts a warning event on a pod. Gives `()`.
    Warn { pod: PodRef, reason: String, message: String },
    /// Gives the pod's [`Rights`] at once, and again at each change, until the channel closes. For a pod
    /// whose admission lists its containers. The channel serves nothing else afterwards.
    Watch { pod: PodRef },
    /// Gives the [`Bequest`] that takes a running pod back to a snapshot, and the pod's [`Terms`] as they are now.
    Open { pod: PodRef, snapshot: SnapshotRef },
    /// Records that the pod has been reset to this snapshot. Gives `()`.
    WasReset { pod: PodRef, snapshot: SnapshotRef, size: Size },
    /// Reads all of a snapshot that a pod runs from. Gives what is damaged, as an `Option<String>`.
    Verify { id: String },
    /// Writes a snapshot's archive into a stream. Gives `()`.
    Export { pod: PodRef, snapshot: SnapshotRef, archive: Fd },
    /// Reads an archive as the contents of a Snapshot that awaits it from this pod. Gives `()`.
    Import { pod: PodRef, snapshot: SnapshotRef, archive: Fd },
    /// Writes an archive of a running pod, with these containers or else all that run. Gives `()`.
    /// Closing the channel cancels it.
    Checkpoint { pod: PodRef, containers: Option<Vec<String>>, archive: Fd },
    /// Reads an archive, from which this pod's sandbox starts for as long as the channel stays open. Gives `()`.
    Expect { pod: PodRef, archive: Fd },
}

/// What a running pod may reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub unrestricted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A pod as containerd describes it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pod {
    pub pod: PodRef,
    pub annotations: Vec<(String, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Admission {
    pub origin: Origin,
    pub terms: Terms,
}

/// What a pod's spec and annotations mean for its shim.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// What the pod has asked for. A clone of a smaller source grows to it.
    pub size: Size,
    /// The pod may reach whatever a runc pod could.
    pub unrestricted: bool,
    pub forkable: bool,
    /// The volumes that it may share with its source.
    pub share_volumes: Vec<String>,
    pub volumes: Vec<VolumeUse>,
    /// Absent for a pod that was made through the CRI alone.
    pub containers: Option<Vec<Declared>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Origin {
    Template(Template),
    /// Ask this pod's shim for a frozen state. `uid` is known if the source is in the API.
    Fork {
        name: String,
        uid: Option<String>,
    },
    Snapshot {
        /// What errors call it.
        name: String,
        bequest: Bequest,
    },
}

/// Where a container has a volume of its pod's spec, as a mount or a device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeUse {
    pub container: String,
    pub path: PathBuf,
    pub volume: String,
    /// Equal for uses of the same part of the volume, and empty for the whole.
    pub part: String,
}

/// A container as its pod's spec declares it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    pub name: String,
    pub image: String,
    /// A digest of the command and arguments, before variables are expanded.
    pub command: String,
    /// An init container that is no sidecar: it runs once, to its end.
    pub runs_once: bool,
}
