//! One module for each command.

mod checkpoint;
mod export;
mod import;
mod reset;
mod restore;
mod sandbox;
mod tree;

pub use checkpoint::Checkpoint;
pub use export::Export;
pub use reset::Reset;
pub use restore::Restore;
pub use sandbox::Target;
pub use tree::tree;

use kube::api::ObjectMeta;
use tiffin_api::Snapshot;
use tiffin_api::snapshot::{SnapshotSpec, Source};

/// Without a name, it is called after its pod.
fn new_snapshot(name: Option<String>, pod: &str, source: Source, ttl: Option<String>) -> Snapshot {
    let generate_name = name.is_none().then(|| format!("{pod}-"));
    let metadata = ObjectMeta { name, generate_name, ..Default::default() };
    Snapshot { metadata, spec: SnapshotSpec { source, ttl }, status: None }
}
