//! `kubectl tiffin restore`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::PostParams;
use tiffin_api::{Key, Snapshot};

use super::import;
use crate::names;
use crate::pod::labels::{self, Labels};
use crate::pod::{self, untrusted};
use crate::screen::qualified_name;
use crate::session::Session;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("origin").required(true))]
pub struct Restore {
    #[arg(group = "origin", value_parser = names::snapshot)]
    snapshot: Option<String>,
    /// An exported file, in place of a Snapshot. It is imported as a new Snapshot.
    #[arg(long, group = "origin", value_name = "FILE")]
    from: Option<PathBuf>,
    /// The new pod's name.
    #[arg(long, value_name = "POD", value_parser = names::pod)]
    name: String,
    /// Writable claims and host paths that the pod may use, though they are newer than the Snapshot.
    #[arg(long, value_name = "A,B")]
    share_volumes: Option<String>,
    /// The pod's labels, in place of its source's.
    #[arg(short, long, value_name = "KEY=VALUE,...", value_parser = labels::parse)]
    labels: Option<Labels>,
    /// Delete the file's Snapshot after this time, such as 1h30m or 7d. The pod runs on.
    #[arg(long, conflicts_with = "snapshot", value_parser = names::ttl)]
    ttl: Option<String>,
    /// Give a file's pod all that it asks for. Look at that with --dry-run first.
    #[arg(long)]
    trust: bool,
    /// Print the pod, and create nothing.
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "client", value_parser = ["client"])]
    dry_run: Option<String>,
}

impl Restore {
    pub async fn run(self, session: &Session) -> Result<()> {
        let pod = match (&self.from, self.snapshot.as_deref().unwrap_or_default()) {
            (Some(path), _) => self.of_file(session, path).await.with_context(|| format!("cannot restore {path:?}")),
            (None, name) => self.of_snapshot(session, name).await.with_context(|| format!("cannot restore {name}")),
        }?;
        if self.dry_run.is_some() {
            return session.screen.print(&pod, &qualified_name(&pod), &serde_saphyr::to_string(&pod)?);
        }
        // A pod that has run is kept even if it fails, for its logs.
        let pod = session.ready(session.create(&pod).await?, |pod| session.keep(pod)).await?;
        session.screen.result(&pod, "restored")
    }

    async fn of_snapshot(&self, session: &Session, name: &str) -> Result<Pod> {
        let snapshot = session.stored(session.get(name).await?).await?;
        let pod = self.prepare(session, pod::of_snapshot(&snapshot)?, import::is_imported(&snapshot)).await?;
        bind(pod, &snapshot)
    }

    async fn of_file(&self, session: &Session, path: &Path) -> Result<Pod> {
        let (file, pod) = import::open(path)?;
        let pod = self.prepare(session, pod, true).await?;
        if self.dry_run.is_some() {
            return Ok(pod);
        }
        // A taken name or a policy's veto should not wait for the upload.
        session.api().create(&PostParams { dry_run: true, field_manager: None }, &pod).await?;
        let snapshot = import::upload(session, file, &pod, self.ttl.clone()).await?;
        bind(pod, &snapshot)
    }

    async fn prepare(&self, session: &Session, mut pod: Pod, is_from_file: bool) -> Result<Pod> {
        if is_from_file && !self.trust {
            self.vet(session, &mut pod)?;
        }
        let labels = match &self.labels {
            Some(labels) => labels.clone(),
            None => labels::inherited(session, pod.labels()).await?,
        };
        pod.metadata.labels = Some(labels).filter(|labels| !labels.is_empty());
        pod.metadata.name = Some(self.name.clone());
        pod.metadata.namespace = Some(session.client.default_namespace().into());
        pod.annotations_mut().extend(self.share_volumes.clone().map(|names| (Key::ShareVolumes.to_string(), names)));
        Ok(pod)
    }

    fn vet(&self, session: &Session, pod: &mut Pod) -> Result<()> {
        let refused = untrusted::refused(pod).join(", ");
        if refused.is_empty() {
            let removed = untrusted::confine(pod).join(", ");
            if !removed.is_empty() {
                session.screen.note(&format!("left out, without --trust: {removed}"));
            }
            return Ok(());
        }
        let problem = format!("the file's pod asks for rights: {refused}");
        ensure!(self.dry_run.is_some(), "{problem}; read the pod with --dry-run, and allow it with --trust");
        session.screen.warn(&format!("{problem}; only --trust creates this pod"));
        Ok(())
    }
}

fn bind(mut pod: Pod, snapshot: &Snapshot) -> Result<Pod> {
    pod.annotations_mut().insert(Key::RestoreFrom.to_string(), snapshot.name_any());
    pod::place(&mut pod, snapshot).map(|()| pod)
}
