//! `kubectl tiffin export`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tempfile::NamedTempFile;
use tiffin_api::Snapshot;
use tokio::fs::File;

use crate::exec::{Job, running_container};
use crate::session::Session;
use crate::{names, pod};

#[derive(clap::Args)]
pub struct Export {
    #[arg(value_parser = names::snapshot)]
    snapshot: String,
    file: PathBuf,
    /// Replace the file if it exists.
    #[arg(long)]
    overwrite: bool,
}

impl Export {
    pub async fn run(self, session: &Session) -> Result<()> {
        let destination = Destination::open(self.file, self.overwrite)?;
        let snapshot = session.stored(session.get(&self.snapshot).await?).await?;
        destination.write(session, &snapshot).await.with_context(|| format!("cannot export {}", self.snapshot))?;
        session.screen.result(&snapshot, "exported")
    }
}

/// A file that appears whole or not at all, and that only its owner can read.
pub struct Destination {
    path: PathBuf,
    overwrite: bool,
    draft: NamedTempFile,
}

impl Destination {
    pub fn open(path: PathBuf, overwrite: bool) -> Result<Self> {
        ensure!(path != Path::new("-"), "an export goes to a file, not to the standard output");
        if let Ok(existing) = path.symlink_metadata() {
            ensure!(existing.is_file(), "{path:?} exists, and is not a regular file");
            ensure!(overwrite, "{path:?} exists; --overwrite replaces it");
        }
        let draft = NamedTempFile::with_prefix_in(".tiffin-", directory_of(&path));
        Ok(Self { draft: draft.with_context(|| format!("cannot write {path:?}"))?, path, overwrite })
    }

    pub async fn write(self, session: &Session, snapshot: &Snapshot) -> Result<()> {
        let pod = pod_beside(session, snapshot).await?;
        let mut file = File::from_std(self.draft.as_file().try_clone()?);
        session.exec(&pod, snapshot, Job::Export(&mut file)).await?;
        let path = self.path.clone();
        self.commit().with_context(|| format!("cannot write {path:?}"))
    }

    fn commit(self) -> std::io::Result<()> {
        self.draft.as_file().sync_all()?;
        if self.overwrite { self.draft.persist(&self.path) } else { self.draft.persist_noclobber(&self.path) }?;
        std::fs::File::open(directory_of(&self.path))?.sync_all()
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A running pod on the snapshot's node: its source, or else a carrier.
async fn pod_beside(session: &Session, snapshot: &Snapshot) -> Result<Pod> {
    let found = snapshot.status.as_ref().and_then(|status| status.source.as_ref()).context("it has no source")?;
    let source = session.api::<Pod>().get_opt(&found.pod).await?;
    if let Some(source) = source.filter(|pod| pod.uid().as_ref() == Some(&found.uid) && running_container(pod).is_ok())
    {
        return Ok(source);
    }
    let mut model = pod::of_snapshot(snapshot)?;
    if super::import::is_imported(snapshot) {
        pod::untrusted::confine(&mut model);
    }
    pod::place(&mut model, snapshot)?;
    session.start_carrier(&model).await
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_is_private_and_replaces_another_only_when_asked_to() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a b.tar");
        let [first, second] = [(); 2].map(|()| Destination::open(path.clone(), false).unwrap());
        assert!(!path.exists());
        first.commit().unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(second.commit().is_err() && Destination::open(path.clone(), false).is_err());
        Destination::open(path, true).unwrap().commit().unwrap();
        assert!(Destination::open(directory.path().into(), true).is_err());
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}
