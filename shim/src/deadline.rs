//! How long the shim waits for a guest, which may never answer.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::timeout;

/// For work in the guest that a caller needs.
pub const DEADLINE: Duration = Duration::from_secs(60);
/// For work in the guest that a caller can do without.
pub const BRIEF_DEADLINE: Duration = Duration::from_secs(5);

pub async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(DEADLINE, call).await
}

pub async fn briefly<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(BRIEF_DEADLINE, call).await
}

pub async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(deadline, call).await.map_err(|_| anyhow!("the guest did not answer within {deadline:?}"))?
}

/// For a change that must not stop halfway when its caller is dropped.
pub async fn to_the_end<T: Send + 'static>(change: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(change).await?
}
