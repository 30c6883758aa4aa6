//! The daemon on each node. It tells shims how their pods start, and keeps what pods share.
//!
//! No running pod depends on it: templates and layers are handed over as descriptors, and what must
//! be remembered is on disk.

mod admission;
mod budget;
mod cluster;
mod flights;
mod layers;
mod ledger;
mod notices;
mod refusals;
mod sandboxes;
mod server;
mod settings;
mod size;
mod snapshots;
mod source;
mod templates;

use std::fs::{DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tiffin_proto::channel::Listener;
use tiffin_proto::monitor::Size;
use tiffin_proto::node::{DISK_DIRECTORY, SOCKET};
use tiffin_vm::Install;

use crate::cluster::Cluster;
use crate::layers::Layers;
use crate::ledger::Ledger;
use crate::size::Demand;
use crate::snapshots::Snapshots;
use crate::templates::Templates;

const LAYER_DIRECTORY: &str = "/var/lib/tiffin/layers";
const LEDGER_DIRECTORY: &str = "/var/lib/tiffin/pods";
const SNAPSHOT_DIRECTORY: &str = "/var/lib/tiffin/snapshots";
const COLLECT_EVERY: Duration = Duration::from_secs(30);

/// tiffin's node daemon. It reaches the cluster through KUBECONFIG, or as its service account.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// This node's name in the cluster.
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    #[command(flatten)]
    layers: layers::Options,
    #[command(flatten)]
    snapshots: snapshots::Options,
}

struct Node {
    name: String,
    /// The largest VM that this node runs.
    capacity: Size,
    cluster: Cluster,
    templates: Arc<Templates>,
    layers: Layers,
    ledger: Ledger,
    snapshots: Snapshots,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { node_name, layers, snapshots } = Arguments::parse();
    // Each running pod holds a connection.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    private_directory(DISK_DIRECTORY)?;
    let install = Install::beside_current_exe()?;
    let node = Arc::new(Node {
        capacity: size::capacity()?,
        cluster: Cluster::watch(&node_name).await?,
        templates: Templates::new(install.clone()),
        layers: Layers::new(private_directory(LAYER_DIRECTORY)?, layers),
        ledger: Ledger::new(private_directory(LEDGER_DIRECTORY)?),
        snapshots: Snapshots::open(private_directory(Path::new(SNAPSHOT_DIRECTORY))?, install, snapshots)?,
        name: node_name,
    });
    private_directory(Path::new(SOCKET).parent().context("the socket has no directory")?)?;
    let listener = Listener::bind(Path::new(SOCKET)).with_context(|| format!("cannot listen on {SOCKET}"))?;
    let trial_boot = node.templates.trial_boot(Demand::default().size(node.capacity));
    tokio::join!(
        server::serve(listener, &node),
        trial_boot,
        node.layers.follow_pulls(),
        notices::follow(&node.cluster),
        snapshots::follow(&node),
        node.snapshots.keep_tidy(),
        collect_garbage(&node)
    );
    Ok(())
}

/// Makes a directory that only root can enter.
fn private_directory<P: AsRef<Path>>(path: P) -> Result<P> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .and_then(|()| std::fs::set_permissions(&path, Permissions::from_mode(0o700)))
        .with_context(|| format!("cannot create {}", path.as_ref().display()))?;
    Ok(path)
}

async fn collect_garbage(node: &Node) {
    loop {
        tokio::time::sleep(COLLECT_EVERY).await;
        let results =
            [node.layers.collect().map(drop), node.ledger.collect(&node.cluster).await, snapshots::collect(node).await];
        for error in results.into_iter().filter_map(Result::err) {
            eprintln!("cannot collect garbage: {error:#}");
        }
    }
}
