//! Snapshots as streams: for kubectl's export and import, and for the CRI's calls.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use tiffin_api::snapshot::Source;
use tiffin_proto::Fd;
use tiffin_proto::builtin::SnapshotRef;
use tiffin_proto::node::PodRef;
use tiffin_proto::shim::Choice;
use tiffin_store::Snapshot;

use super::work::{Cancel, Claim, blocking};
use super::{Snapshots, resource, restore, template};
use crate::Node;

/// They have to fit the Snapshot's status.
const MAX_VOLUME_NAME_BYTES: usize = 64 << 10;

pub async fn export(node: &Node, pod: &PodRef, SnapshotRef { name, uid }: &SnapshotRef, archive: Fd) -> Result<()> {
    let export =
        async { node.snapshots.write_archive(restore::find(node, pod, name, Some(uid)).await?, archive).await };
    export.await.with_context(|| format!("cannot export snapshot {name:?}"))
}

pub async fn import(node: &Node, pod: &PodRef, SnapshotRef { name, uid }: &SnapshotRef, archive: Fd) -> Result<()> {
    let import = async {
        let resource = node.cluster.fetch_snapshot(&pod.namespace, name).await?;
        let found = resource.status.as_ref().and_then(|status| status.source.as_ref());
        let is_awaited = matches!(resource.spec.source, Source::Upload(_)) && found.is_some_and(|it| it.uid == pod.uid);
        ensure!(is_awaited && resource.uid().as_ref() == Some(uid), "it awaits no file from this pod");
        let _claim = node.snapshots.claims.claim(uid).context("it is being written already")?;
        resource::write(node, &resource, None, node.snapshots.read_archive(&pod.namespace, uid, archive)).await
    };
    import.await.with_context(|| format!("cannot import snapshot {name:?}"))
}

pub async fn checkpoint(node: &Node, pod: &PodRef, containers: Option<Vec<String>>, archive: Fd) -> Result<()> {
    let checkpoint = async {
        let (temporary, spec) = (Temporary::new(&node.snapshots, pod)?, node.cluster.cached(pod));
        let containers = containers.map_or(Choice::Running, Choice::Named);
        let snapshot = node.snapshots.take(&temporary.claim.id, pod, spec.as_deref(), containers, false).await?;
        node.snapshots.write_archive(snapshot, archive).await
    };
    checkpoint.await.with_context(|| format!("cannot checkpoint pod {:?}", pod.name))
}

/// The pod's next sandbox starts from the archive for as long as the result lives.
pub async fn expect<'a>(node: &'a Node, pod: &'a PodRef, archive: Fd) -> Result<Temporary<'a>> {
    let temporary = Temporary::new(&node.snapshots, pod)?;
    let snapshot = node.snapshots.read_archive(&pod.namespace, &temporary.claim.id, archive).await;
    node.snapshots.expected.lock().unwrap().insert(pod.uid.clone(), snapshot.context("cannot read the checkpoint")?);
    Ok(temporary)
}

/// A snapshot that no resource names. What a crash leaves of it goes at the next collection.
pub struct Temporary<'a> {
    snapshots: &'a Snapshots,
    pod: &'a PodRef,
    claim: Claim,
}

impl<'a> Temporary<'a> {
    fn new(snapshots: &'a Snapshots, pod: &'a PodRef) -> Result<Self> {
        let id = hex::encode(tiffin_vm::random::<16>()?);
        Ok(Self { snapshots, pod, claim: snapshots.claims.claim(&id).context("its id is taken")? })
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        self.snapshots.expected.lock().unwrap().retain(|_, snapshot| snapshot.id() != self.claim.id);
        drop(self.snapshots.remove(&self.pod.namespace, &self.claim.id));
    }
}

impl Snapshots {
    async fn write_archive(&self, snapshot: Snapshot, archive: Fd) -> Result<()> {
        let _slot = self.archives.acquire().await?;
        let (store, cancel, mut archive) =
            (self.store.clone(), Cancel::default(), BufWriter::new(archive.into_inner::<File>()?));
        let cancelled = cancel.flag();
        blocking(move || store.export(&snapshot, &mut archive, cancelled).and_then(|()| Ok(archive.flush()?))).await
    }

    async fn read_archive(&self, namespace: &str, id: &str, archive: Fd) -> Result<Snapshot> {
        let _slot = self.archives.acquire().await?;
        let (store, cancel, archive) = (self.store.clone(), Cancel::default(), archive.into_inner::<File>()?);
        let (namespace, id, cancelled) = (namespace.to_owned(), id.to_owned(), cancel.flag());
        blocking(move || {
            let (draft, description) = store.import(&namespace, archive, cancelled)?;
            description.template.as_deref().map(template::parse).transpose()?;
            let names = description.inheritance.volumes.keys().map(|name| name.len() + 1).sum::<usize>();
            ensure!(names <= MAX_VOLUME_NAME_BYTES, "it names more volumes than a pod can have");
            draft.commit(&id, description)
        })
        .await
    }
}
