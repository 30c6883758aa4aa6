//! Image layers as EROFS files, converted from the overlayfs snapshotter's directories.

mod containerd;
mod convert;
mod store;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use tiffin_proto::Fd;
use tiffin_proto::monitor::Layer;
use tiffin_store::Budget;
use tokio::sync::watch;

use self::containerd::Pulls;
use self::convert::{Priority, convert};
use self::store::{Entry, Store};
use crate::budget;
use crate::flights::Flights;

/// Enough that a small image seldom waits behind large ones.
const CONVERSIONS_AT_ONCE: usize = 4;
const RECONNECT_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// The most disk space for converted image layers that no pod uses.
    #[arg(long, env = "TIFFIN_LAYER_BUDGET", value_name = "SIZE", default_value = "10Gi", value_parser = budget::parse)]
    layer_budget: Budget,
    /// Whether to convert layers as containerd pulls them, before a pod asks.
    #[arg(long, env = "TIFFIN_CONVERT_ON_PULL", value_name = "BOOL", default_value_t = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    convert_on_pull: bool,
    /// containerd's socket, which tells of pulls.
    #[arg(long, env = "CONTAINERD_ADDRESS", value_name = "PATH", default_value = "/run/containerd/containerd.sock")]
    containerd_address: String,
}

pub struct Layers {
    options: Options,
    store: Store,
    conversions: Flights<String, Fd>,
    /// Rings whenever a pod has to wait for a conversion.
    pod_waits: watch::Sender<()>,
}

impl Layers {
    pub fn new(directory: impl Into<PathBuf>, options: Options) -> Self {
        let conversions = Flights::new(CONVERSIONS_AT_ONCE);
        Self { options, store: Store::new(directory.into()), conversions, pod_waits: watch::Sender::new(()) }
    }

    /// The layer is in use for as long as any process has its file.
    pub async fn get(&self, source: &Path) -> Result<Layer> {
        let get = async {
            let entry = self.store.entry(source)?;
            let mut _fresh = None;
            if !entry.exists() {
                self.pod_waits.send_replace(());
                _fresh = Some(self.convert(&entry, Priority::Normal).await?);
            }
            entry.layer()
        };
        get.await.with_context(|| format!("cannot make an image layer of {}", source.display()))
    }

    /// The layer with this id, if the node still has those very bytes.
    pub fn find(&self, id: &str) -> Option<Layer> {
        self.store.find(id)
    }

    /// Gives the new file, open, so that it is not collected before those who wait for it have run.
    async fn convert(&self, entry: &Entry, priority: Priority) -> Result<Fd> {
        let (id, entry) = (entry.id.clone(), entry.clone());
        let job = async move {
            let partial = entry.begin()?;
            convert(&entry.source, partial.path(), priority).await?;
            entry.finish(partial).await.map(Fd::new)
        };
        self.conversions.join(id, job).await
    }

    /// Converts the layers that containerd unpacks, one at a time. Pods do not depend on it.
    pub async fn follow_pulls(&self) {
        if !self.options.convert_on_pull {
            return;
        }
        let mut last_complaint = String::new();
        loop {
            let Err(error) = self.follow_connection(&mut last_complaint).await;
            let complaint = format!("cannot follow pulls at {}: {error:#}", self.options.containerd_address);
            if complaint != last_complaint {
                eprintln!("{complaint}");
            }
            last_complaint = complaint;
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }

    async fn follow_connection(&self, last_complaint: &mut String) -> Result<Infallible> {
        let mut pulls = Pulls::watch(&self.options.containerd_address).await?;
        last_complaint.clear();
        loop {
            let snapshot = pulls.next().await?;
            let convert = async {
                let (directory, size) = pulls.locate(&snapshot).await?;
                self.convert_ahead(&directory, size).await
            };
            if let Err(error) = convert.await {
                eprintln!("cannot convert snapshot {snapshot} ahead: {error:#}");
            }
        }
    }

    /// A guess never takes the place of a layer that a pod has used.
    async fn convert_ahead(&self, source: &Path, size: u64) -> Result<()> {
        let entry = self.store.entry(source)?;
        if !entry.exists() && size <= self.collect()? {
            self.convert(&entry, Priority::LowUntil(self.pod_waits.subscribe())).await?;
        }
        Ok(())
    }

    /// Removes the layers whose directories are gone, and unused ones beyond the budget. Gives the room that is left.
    pub fn collect(&self) -> Result<u64> {
        self.store.collect(self.options.layer_budget, |id| self.conversions.is_running(&id.into()))
    }
}

#[cfg(test)]
mod tests;
