//! Sharing work between threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{panic, thread};

use anyhow::Result;

pub static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Works through `items` until one fails. Each thread has its own `state`, and the results come in no order.
pub fn map<T: Sync, S, R: Send>(
    threads: usize,
    items: &[T],
    state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let run = || {
        let mut state = state();
        let mine = std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed)));
        let results: Result<Vec<R>> = mine.map(|item| work(&mut state, item)).collect();
        results.inspect_err(|_| next.store(items.len(), Relaxed))
    };
    thread::scope(|scope| {
        // Should a thread not start, the others do its share.
        let others: Vec<_> =
            (1..threads.min(items.len())).flat_map(|_| thread::Builder::new().spawn_scoped(scope, run)).collect();
        let mut results = run()?;
        for other in others {
            results.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(results)
    })
}
