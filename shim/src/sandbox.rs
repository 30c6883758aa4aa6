//! A pod as its pause task's spec describes it, and what it leaves on the node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::DIRECTORY;

use crate::directory::Directory;
use crate::error::unsupported;
use crate::{cgroup, spec};

const SHORT_ID: usize = 16;

pub struct Sandbox {
    pub id: String,
    pub pod: PodRef,
    pub directory: Directory,
    /// The monitor's cgroup.
    pub leaf: PathBuf,
}

impl Sandbox {
    pub fn new(id: &str, spec: &Spec) -> Result<Self> {
        ensure!(!id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric()), "{id:?} is not a sandbox id");
        let short_id = &id[..id.len().min(SHORT_ID)];
        let field = |name| spec::annotation(spec, name).map(String::from);
        let pod =
            PodRef { namespace: field("sandbox-namespace")?, name: field("sandbox-name")?, uid: field("sandbox-uid")? };
        let cgroups_path = spec.linux().as_ref().and_then(|linux| linux.cgroups_path().as_ref()?.to_str());
        Ok(Self {
            id: id.into(),
            directory: Directory::new(Path::new(DIRECTORY), short_id, &pod.namespace, &pod.name),
            leaf: cgroup::leaf(cgroups_path.unwrap_or_default(), short_id)?,
            pod,
        })
    }

    /// Ends the monitor if it still runs. It can be repeated, and needs nothing of the shim that made the sandbox.
    pub async fn clean_up(&self) -> Result<()> {
        self.directory.remove().context("cannot remove the pod's directory")?;
        cgroup::remove(&self.leaf).await
    }
}

/// Refuses a pod that asks to share the node's kernel.
pub fn network_namespace(spec: &Spec) -> Result<&Path> {
    let own = |kind, field: &str| {
        spec::namespace(spec, kind).ok_or_else(|| unsupported(format!("{field}: the pod has a kernel of its own")))
    };
    let network = own(LinuxNamespaceType::Network, "hostNetwork")?;
    own(LinuxNamespaceType::Pid, "hostPID")?;
    own(LinuxNamespaceType::Ipc, "hostIPC")?;
    if spec::namespace(spec, LinuxNamespaceType::User).is_some() {
        return Err(unsupported("user namespaces (hostUsers: false): the pod has a kernel of its own"));
    }
    network.path().as_deref().context("the sandbox's spec names no network namespace")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(kinds: &[&str]) -> Result<PathBuf> {
        let namespaces: Vec<_> =
            kinds.iter().map(|kind| json!({"type": kind, "path": format!("/ns/{kind}")})).collect();
        let spec = serde_json::from_value(json!({"ociVersion": "1.2.0", "linux": {"namespaces": namespaces}}))?;
        network_namespace(&spec).map(PathBuf::from)
    }

    #[test]
    fn host_and_user_namespaces_are_refused_by_name() {
        assert_eq!(check(&["pid", "ipc", "network"]).unwrap(), Path::new("/ns/network"));
        for (kinds, name) in [
            (&["pid", "ipc"][..], "hostNetwork"),
            (&["ipc", "network"], "hostPID"),
            (&["pid", "network"], "hostIPC"),
            (&["pid", "ipc", "network", "user"], "hostUsers"),
        ] {
            assert!(check(kinds).unwrap_err().to_string().contains(name));
        }
    }
}
