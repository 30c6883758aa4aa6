//! What a pod starts from: a blank guest, another pod, or a snapshot.

use anyhow::{Context, Result};
use tiffin_proto::Fd;
use tiffin_proto::node::{Origin, PodRef, Terms};
use tiffin_proto::shim::{self, Bequest, Inheritance, Request};
use tiffin_vm::{Cgroup, Frozen};

pub struct Start {
    pub frozen: Frozen,
    /// Absent for a blank guest.
    pub inheritance: Option<Inheritance>,
    /// The state of the source's file server.
    pub files: Option<Fd>,
}

impl Start {
    pub async fn obtain(pod: &PodRef, origin: Origin, terms: &Terms, cgroup: &Cgroup) -> Result<Self> {
        match origin {
            Origin::Template(template) => {
                let frozen = Frozen::receive(shim::Machine::Stored(template), Some(cgroup)).await?;
                Ok(Self { frozen, inheritance: None, files: None })
            }
            Origin::Fork { name, uid } => {
                let (containers, share_volumes) = (terms.containers.clone(), terms.share_volumes.clone());
                let request = Request::Fork { uid, containers, share_volumes };
                let fork = async { Self::inherit(shim::ask(&pod.namespace, &name, &request).await?.0, cgroup).await };
                fork.await.with_context(|| format!("cannot fork pod {name:?}"))
            }
            Origin::Snapshot { name, bequest } => {
                Self::inherit(bequest, cgroup).await.with_context(|| format!("cannot restore {name}"))
            }
        }
    }

    async fn inherit(Bequest { machine, inheritance, files }: Bequest, cgroup: &Cgroup) -> Result<Self> {
        Ok(Self { frozen: Frozen::receive(machine, Some(cgroup)).await?, inheritance: Some(inheritance), files })
    }
}
