//! `kubectl checkpoint`

use std::path::PathBuf;

use anyhow::{Context, Result};
use tiffin_api::snapshot::Source;

use super::export::Destination;
use super::new_snapshot;
use crate::names;
use crate::screen::qualified_name;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Checkpoint {
    /// A running tiffin pod.
    #[arg(value_parser = names::pod)]
    pod: String,
    /// The default is the pod's name with a random ending.
    #[arg(long, value_name = "SNAPSHOT", value_parser = names::snapshot)]
    name: Option<String>,
    /// Delete the Snapshot after this time, such as 1h30m or 7d.
    #[arg(long, value_parser = names::ttl)]
    ttl: Option<String>,
    /// Also write it to a file that `kubectl tiffin restore --from` opens in any cluster.
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Replace the file if it exists.
    #[arg(long, requires = "export")]
    overwrite: bool,
}

impl Checkpoint {
    pub async fn run(self, session: &Session) -> Result<()> {
        let destination = self.export.map(|path| Destination::open(path, self.overwrite)).transpose()?;
        let snapshot = new_snapshot(self.name, &self.pod, Source::Pod(self.pod.clone()), self.ttl);
        let snapshot = session.stored(session.create(&snapshot).await?).await?;
        session.keep(&snapshot);
        if let Some(destination) = destination {
            let exported = destination.write(session, &snapshot).await;
            exported.with_context(|| format!("{} is stored, but not exported", qualified_name(&snapshot)))?;
        }
        session.screen.result(&snapshot, "stored")
    }
}
