//! Containers whose image takes longer to convert than their start may take.
//!
//! When a start times out, containerd marks the container as exited, and a pod that never restarts has failed. So
//! shortly before that the shim reports the container as running, and really starts it once its layers have come.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use tiffin_proto::monitor::Layer;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use crate::container::Draft;
use crate::node;
use crate::pod::Pod;
use crate::task::Task;

/// A longer wait gives the pod an event.
const SLOW: Duration = Duration::from_secs(10);

type Layers = BoxFuture<'static, Result<Vec<Layer>>>;

/// What is left to do for a container that the guest does not have yet.
pub struct Late {
    pub draft: Draft,
    pub layers: Layers,
}

/// The call that creates a container.
pub struct Caller {
    /// The rest of its time is for the start, which has the same deadline.
    waits_until: Option<Instant>,
    gone: oneshot::Receiver<()>,
}

impl Caller {
    /// A timeout of zero is none. The call holds the sender for as long as it lasts.
    pub fn new(timeout_nanos: i64) -> (Self, oneshot::Sender<()>) {
        let waits_until =
            (timeout_nanos > 0).then(|| Instant::now() + Duration::from_nanos(timeout_nanos as u64 / 4 * 3));
        let (presence, gone) = oneshot::channel();
        (Self { waits_until, gone }, presence)
    }

    /// `None` if the caller cannot wait so long. If it has gone, a task made now would never be deleted.
    pub async fn wait_for<T>(self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        tokio::select! {
            result = work => result.map(Some),
            _ = self.gone => bail!("containerd no longer waits for the container"),
            () = sleep_until(self.waits_until.unwrap_or_else(Instant::now)), if self.waits_until.is_some() => Ok(None),
        }
    }
}

/// Asks the daemon for an image's layers.
pub fn layers(pod: &Pod, image: &str, directories: Vec<PathBuf>) -> Layers {
    let (pod, image, mut layers) = (pod.sandbox.pod.clone(), image.to_owned(), node::layers(directories).boxed());
    Box::pin(async move {
        if let Ok(layers) = timeout(SLOW, &mut layers).await {
            return layers;
        }
        let message = format!("image {image:?} is still being converted for this node; its command runs after that");
        node::warn(pod, "ConvertingImage", message);
        layers.await
    })
}

impl Late {
    /// Until the layers come, the process counts as created, so any signal ends it.
    pub async fn start(self, task: Arc<Task>) {
        let Task { pod, first, container: Some(container), .. } = &*task else { return };
        let layers = tokio::select! {
            layers = self.layers => layers,
            _ = first.wait() => return,
        };
        let make = async { container.make(pod, self.draft, layers?).await };
        if let Err(error) = container.start_after(pod, first, make).await {
            node::warn(
                pod.sandbox.pod.clone(),
                "Failed",
                format!("cannot start container {:?}: {error:#}", container.name),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn a_caller_waits_for_most_of_its_time() {
        let (began, (caller, _presence)) = (Instant::now(), Caller::new(40_000_000));
        assert_eq!(caller.wait_for::<()>(pending()).await.unwrap(), None);
        assert!(began.elapsed() >= Duration::from_millis(30));
    }

    #[tokio::test]
    async fn a_caller_without_a_deadline_waits_until_it_goes() {
        let (caller, presence) = Caller::new(0);
        let mut wait = caller.wait_for::<()>(pending()).boxed();
        assert!(timeout(Duration::from_millis(10), &mut wait).await.is_err());
        drop(presence);
        assert!(wait.await.is_err());
    }
}
