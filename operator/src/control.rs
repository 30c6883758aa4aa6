//! What the controllers share.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use kube::runtime::Controller;
use kube::runtime::controller::{Action, Config, Error};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

const AT_ONCE: u16 = 32;
pub const RETRY_AFTER: Duration = Duration::from_secs(2);

/// `reconcile` gives the time after which there is more to do, even if nothing changes.
pub async fn run<K, F>(controller: Controller<K>, client: &Client, reconcile: fn(Arc<K>, Client) -> F)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = kube::Result<Option<Duration>>> + Send + 'static,
{
    let reconcile = |object, client: Arc<Client>| {
        reconcile(object, Client::clone(&client)).map(|outcome| match outcome {
            Ok(wait) => Ok(wait.map_or_else(Action::await_change, Action::requeue)),
            // Another writer came first, and the watch brings its version.
            Err(kube::Error::Api(status)) if status.code == 409 || status.is_not_found() => Ok(Action::await_change()),
            Err(error) => Err(error),
        })
    };
    let controller = controller.with_config(Config::default().concurrency(AT_ONCE));
    let outcomes = controller.run(reconcile, |_, _, _| Action::requeue(RETRY_AFTER), Arc::new(client.clone()));
    outcomes
        .for_each(async |outcome| match outcome {
            Ok(_) | Err(Error::ObjectNotFound(_)) => {}
            Err(Error::ReconcilerFailed(error, object)) => eprintln!("{object}: {error}"),
            Err(Error::QueueError(error)) => eprintln!("cannot watch {}: {error}", K::plural(&())),
            Err(error) => eprintln!("{error}"),
        })
        .await;
}
