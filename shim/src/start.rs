//! What a pod starts from: a blank guest, another pod, or a snapshot.

use anyhow::{Context, Error, Result};
use tiffin_proto::Fd;
use tiffin_proto::node::{Admission, Origin, Terms};
use tiffin_proto::shim::{self, Bequest, Inheritance, Request};
use tiffin_vm::{Cgroup, Frozen};

use crate::inheritance;
use crate::sandbox::Sandbox;

pub struct Start {
    pub frozen: Frozen,
    /// Absent for a blank guest.
    pub inheritance: Option<Inheritance>,
    /// The state of the source's file server.
    pub files: Option<Fd>,
    pub terms: Terms,
}

impl Start {
    pub async fn obtain(sandbox: &Sandbox, Admission { origin, terms }: Admission, cgroup: &Cgroup) -> Result<Self> {
        let (bequest, failure) = match origin {
            Origin::Template(template) => {
                let frozen = Frozen::receive(shim::Machine::Stored(template), Some(cgroup)).await?;
                return Ok(Self { frozen, inheritance: None, files: None, terms });
            }
            Origin::Fork { name, uid } => {
                let (containers, share_volumes) = (terms.containers.clone(), terms.share_volumes.clone());
                let request = Request::Fork { uid, containers, share_volumes };
                let answer = shim::ask(&sandbox.pod.namespace, &name, &request).await;
                (answer.map(|(bequest, _)| bequest).map_err(Error::from), format!("cannot fork pod {name:?}"))
            }
            Origin::Snapshot { name, bequest } => (
                inheritance::check_stored(&bequest.inheritance, &terms).map(|()| bequest),
                format!("cannot restore {name}"),
            ),
        };
        let Bequest { machine, inheritance, files } = bequest.context(failure.clone())?;
        let frozen = Frozen::receive(machine, Some(cgroup)).await.context(failure)?;
        Ok(Self { frozen, inheritance: Some(inheritance), files, terms })
    }
}
