//! What a snapshot says of its pod. It is stored for good, so a field can only be added, with a default.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tiffin_proto::monitor::Size;
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::Inheritance;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub pod: PodRef,
    /// The pod's labels, annotations and spec, as the JSON of a `PodTemplateSpec`. Absent for a pod outside the API.
    pub template: Option<String>,
    pub taken_at: SystemTime,
    /// Whether the guest had stopped its containers. If not, the state is only good for forensics.
    pub quiet: bool,
    pub machine: Machine,
    pub inheritance: Inheritance,
}

/// What lies in the slots of the VM's devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub size: Size,
    pub boot_memory: u64,
    /// The id of the layer in each slot of the image device.
    pub layers: Vec<String>,
    /// The name of the volume in each slot of the volume device.
    pub volumes: Vec<String>,
    /// The slot of each writable disk, by name.
    pub disks: BTreeMap<String, u32>,
    pub last_disk: u32,
}
