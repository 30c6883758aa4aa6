//! Work on the store, which blocks, can be given up, and must not overlap.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;

/// The ids of the snapshots that someone is working on.
#[derive(Clone, Default)]
pub struct Claims(Arc<Mutex<HashSet<String>>>);

impl Claims {
    /// `None` if someone else has it.
    pub fn claim(&self, id: &str) -> Option<Claim> {
        self.0.lock().unwrap().insert(id.into()).then(|| Claim { id: id.into(), claims: self.clone() })
    }
}

/// Keeps all other work, and the collector, off a snapshot.
pub struct Claim {
    pub id: String,
    claims: Claims,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claims.0.lock().unwrap().remove(&self.id);
    }
}

/// Stops the store's work when it is dropped.
#[derive(Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.0.clone()
    }
}

impl Drop for Cancel {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The work begins at once, and goes on if its result is dropped.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await? }
}
