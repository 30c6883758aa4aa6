//! Slow work that many ask for at once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::Semaphore;

type Flight<T> = Shared<BoxFuture<'static, Result<T, String>>>;

/// Runs one job at a time for each key, and a bounded number in all. A job goes on when those who
/// asked for it give up, so that their retries find it further along.
pub struct Flights<K, T> {
    running: Arc<Mutex<HashMap<K, Flight<T>>>>,
    slots: Arc<Semaphore>,
}

impl<K: Clone + Eq + Hash + Send + 'static, T: Clone + Send + Sync + 'static> Flights<K, T> {
    pub fn new(at_once: usize) -> Self {
        Self { running: Arc::default(), slots: Arc::new(Semaphore::new(at_once)) }
    }

    pub fn is_running(&self, key: &K) -> bool {
        self.running.lock().unwrap().contains_key(key)
    }

    /// Awaits the running job for `key`, or else starts `job`.
    pub async fn join(&self, key: K, job: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let (running, slots) = (self.running.clone(), self.slots.clone());
        let start = |key: &K| {
            let key = key.clone();
            let task = tokio::spawn(async move {
                let _slot = slots.acquire().await;
                // A task of its own, so that the key is freed even after a panic.
                let result = tokio::spawn(job).await;
                running.lock().unwrap().remove(&key);
                result?
            });
            task.map(|result| result.unwrap_or_else(|error| Err(error.into())).map_err(|error| format!("{error:#}")))
        };
        let flight =
            self.running.lock().unwrap().entry(key).or_insert_with_key(|key| start(key).boxed().shared()).clone();
        flight.await.map_err(|error| anyhow!(error))
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_job_outlives_its_asker_and_serves_the_next() {
        let flights = Flights::new(1);
        let (finish, finished) = oneshot::channel();
        assert!(flights.join("key", async { Ok(finished.await?) }).now_or_never().is_none());
        finish.send("first").unwrap();
        assert_eq!(flights.join("key", async { Ok("second") }).await.unwrap(), "first");
    }

    #[tokio::test]
    async fn a_failure_is_not_kept() {
        let flights = Flights::new(1);
        assert_eq!(flights.join("key", async { Err(anyhow!("broken")) }).await.unwrap_err().to_string(), "broken");
        assert_eq!(flights.join("key", async { Ok(1) }).await.unwrap(), 1);
    }
}
