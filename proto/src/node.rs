//! What a shim or the CRI proxy asks of its node's daemon. Each request is answered by a `Reply` of the type that it names.

use std::path::PathBuf;
use std::time::SystemTime;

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
    /// Records that a pod runs from what an admission gave it, in a VM of this size. Gives `()`.
    Started { pod: PodRef, size: Size, receipt: Receipt },
    /// Gives the [`Size`] that a pod needs now. These limits of one container stand in for a pod outside the API.
    Resize { pod: PodRef, millicpus: u64, memory: u64 },
    /// Gives the layers for these directories of the overlayfs snapshotter, in their order.
    Layers(Vec<PathBuf>),
    /// Puts a warning event on a pod. Gives `()`.
    Warn { pod: PodRef, reason: String, message: String },
    /// Gives the pod's [`Settings`] at once, and again at each change, until the channel closes. For a pod
    /// whose admission lists its containers. The channel serves nothing else afterwards.
    Watch { pod: PodRef },
    /// Gives the [`Admission`] that takes a running pod to a snapshot, or else to what its annotations now name.
    Open { pod: PodRef, snapshot: Option<SnapshotRef> },
    /// Gives whether a pod that is being signalled is to keep its state for its Sandbox, as a `bool`.
    Stopping(Tenant),
    /// Stores that state. Gives `()` once it is durable, or no longer wanted.
    Suspend { tenant: Tenant, bequest: Box<Bequest>, taken_at: SystemTime },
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

/// What can change while a pod runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The pod may reach whatever a runc pod could.
    pub unrestricted: bool,
    /// The container in which the upstream SDK's requests are carried out.
    pub sdk_container: Option<String>,
    pub sandbox: Option<SandboxRef>,
    /// It waits in a warm pool for a claim.
    pub is_pooled: bool,
    /// Equal for annotations that name the same pod or snapshot to start from.
    pub origin: Option<String>,
}

/// A Sandbox of upstream's, in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxRef {
    pub name: String,
    pub uid: String,
}

/// A Sandbox's pod.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub pod: PodRef,
    pub sandbox: SandboxRef,
    /// When its VM started.
    pub since: SystemTime,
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
    pub receipt: Receipt,
}

/// What the daemon records once the pod runs. Until then a start can fail, and nothing is used up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    /// The Snapshot that the pod descends from.
    pub parent: Option<String>,
    /// The message of its condition `PodRestored`.
    pub restored: Option<String>,
    /// The suspended states that no other pod may resume any more.
    pub spent: Vec<String>,
    /// One of those that did not fit the pod, with the reason.
    pub set_aside: Option<(String, String)>,
}

/// What a pod's spec and annotations mean for its shim.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// What the pod has asked for. A clone of a smaller source grows to it.
    pub size: Size,
    pub settings: Settings,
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
