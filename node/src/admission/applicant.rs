//! Gets a pod what it is to start from, if that fits it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use tiffin_api::Start;
use tiffin_proto::inheritance;
use tiffin_proto::node::{Admission, Origin, PodRef, Receipt};
use tiffin_store::Snapshot;

use super::Wishes;
use crate::snapshots::{restore, template};
use crate::{Node, refusals, source};

pub struct Applicant<'a> {
    pub node: &'a Node,
    pub id: &'a PodRef,
    pub pod: Option<Arc<Pod>>,
    pub wishes: Wishes,
    pub receipt: Receipt,
    /// It has a VM, which the new one is to replace.
    pub is_running: bool,
}

impl Applicant<'_> {
    pub async fn start(mut self, start: Option<Start>) -> Result<Admission> {
        match start {
            Some(Start::Restore(name)) => {
                self.receipt.restored = self.pod.is_some().then(|| format!("restored from snapshot {name:?}"));
                self.restore(&name, None).await.with_context(|| format!("cannot restore snapshot {name:?}"))
            }
            Some(Start::Fork(name)) => {
                let uid = match self.spec() {
                    Some(spec) => self.find_source(&name, spec).await?,
                    None => None,
                };
                self.receipt.parent = uid.as_ref().and_then(|uid| self.node.ledger.parent(uid));
                Ok(self.admit(Origin::Fork { name, uid }))
            }
            None => {
                let template = self.node.templates.get(self.wishes.demand.size(self.node.capacity)).await?;
                Ok(self.admit(Origin::Template(template)))
            }
        }
    }

    pub async fn restore(mut self, name: &str, uid: Option<&str>) -> Result<Admission> {
        let snapshot = restore::find(self.node, self.id, name, uid).await?;
        self.receipt.parent = Some(name.into());
        self.take_over(format!("snapshot {name:?}"), &snapshot).await
    }

    /// `name` is for errors.
    pub async fn take_over(self, name: String, snapshot: &Snapshot) -> Result<Admission> {
        self.check(snapshot)?;
        inheritance::check_stored(&snapshot.description().inheritance, &self.wishes.terms)?;
        self.lend(name, snapshot).await
    }

    /// A state that is missing or damaged stops the pod. One that its spec has left behind is set aside.
    pub async fn resume(mut self, name: String) -> Result<Admission> {
        let failure = format!("cannot resume from snapshot {name:?}; delete that to start without it");
        let snapshot = restore::find(self.node, self.id, &name, None).await.context(failure.clone())?;
        let fits = inheritance::check_own(&snapshot.description().inheritance, &self.wishes.terms);
        if let Err(cause) = fits.and_then(|()| self.check(&snapshot)) {
            (self.receipt.restored, self.receipt.set_aside) = (None, Some((name, format!("{cause:#}"))));
            return self.start(None).await;
        }
        self.receipt.parent = Some(name.clone());
        self.lend(format!("snapshot {name:?}"), &snapshot).await.context(failure)
    }

    async fn lend(self, name: String, snapshot: &Snapshot) -> Result<Admission> {
        let bequest = restore::lend(self.node, self.is_running.then_some(&self.id.uid), snapshot).await?;
        if self.wishes.terms.settings.is_pooled {
            self.node.snapshots.mounts.preload(snapshot.id());
        }
        Ok(self.admit(Origin::Snapshot { name, bequest }))
    }

    fn check(&self, snapshot: &Snapshot) -> Result<()> {
        let description = snapshot.description();
        ensure!(description.quiet, "its guest did not answer when it was taken, so it is only good for forensics");
        self.wishes.demand.take_over(description.machine.size, self.node.capacity)?;
        let source = description.template.as_deref().map(template::parse).transpose()?.and_then(|it| it.spec);
        source.iter().zip(self.spec()).try_for_each(|(source, spec)| refusals::check_clone(source, spec))
    }

    /// Gives its uid.
    async fn find_source(&self, name: &str, spec: &PodSpec) -> Result<Option<String>> {
        let source = source::find(self.node, self.id, name).await?;
        let check = || {
            let size = source.uid().and_then(|uid| self.node.ledger.size(&uid));
            size.into_iter().try_for_each(|size| self.wishes.demand.take_over(size, self.node.capacity).map(drop))?;
            source.spec.iter().try_for_each(|source| refusals::check_clone(source, spec))
        };
        check().with_context(|| format!("cannot fork pod {name:?}")).map(|()| source.uid())
    }

    fn spec(&self) -> Option<&PodSpec> {
        self.pod.as_ref()?.spec.as_ref()
    }

    fn admit(self, origin: Origin) -> Admission {
        Admission { origin, terms: self.wishes.terms, receipt: self.receipt }
    }
}
