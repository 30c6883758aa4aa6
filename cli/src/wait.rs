//! Waiting for objects, by watches.

use std::collections::HashSet;
use std::pin::pin;

use anyhow::{Context, Result, bail, ensure};
use futures::future::OptionFuture;
use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::{Event, Pod, PodStatus};
use kube::ResourceExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, watch_object, watcher};
use tiffin_api::Snapshot;
use tiffin_api::snapshot::Phase;

use crate::screen::qualified_name;
use crate::session::{Kind, Session};

/// The reasons of the kubelet's events for a pod that it cannot start. Other warnings may pass.
const REFUSALS: [&str; 4] = ["FailedCreatePodSandBox", "Failed", "InspectFailed", "ErrImageNeverPull"];
/// The reason of the event for a suspension that has been given up.
const LOST: &str = "StateLost";

impl Session {
    pub(crate) async fn get<K: Kind>(&self, name: &str) -> Result<K> {
        let (kind, namespace) = (K::kind(&()), self.client.default_namespace());
        let found = self.api().get_opt(name).await.with_context(|| format!("cannot read {kind} {name}"))?;
        found.with_context(|| format!("{kind} {name} does not exist in namespace {namespace}"))
    }

    pub(crate) async fn stored(&self, snapshot: Snapshot) -> Result<Snapshot> {
        self.until_snapshot(snapshot, |snapshot| snapshot.phase().0 == Phase::Stored).await
    }

    /// Fails if the snapshot does.
    pub(crate) async fn until_snapshot(
        &self,
        snapshot: Snapshot,
        goal: impl Fn(&Snapshot) -> bool,
    ) -> Result<Snapshot> {
        self.until(snapshot, |snapshot| {
            let name = qualified_name(snapshot);
            match snapshot.phase() {
                (Phase::Failed, message) => bail!("{name} has failed: {message}"),
                (Phase::Pending, "") => self.screen.progress(format!("waiting for tiffin-operator to see {name}")),
                (Phase::Pending, message) => self.screen.progress(message.into()),
                (Phase::Writing, _) => self.screen.progress(format!("writing {name}")),
                (Phase::Stored, _) => {}
            }
            Ok(goal(snapshot))
        })
        .await
    }

    /// Waits until a pod is ready, or has run to a good end. Its warnings are passed on.
    pub(crate) async fn ready(&self, pod: Pod, on_start: impl Fn(&Pod)) -> Result<Pod> {
        let (name, uid) = (qualified_name(&pod), pod.uid().unwrap_or_default());
        self.screen.progress(format!("waiting for {name} to start"));
        let ready = self.until(pod, |pod| {
            let status = pod.status.clone().unwrap_or_default();
            let phase = status.phase.as_deref().unwrap_or("Pending");
            if phase != "Pending" {
                self.screen.progress(format!("waiting for {name} to be ready"));
                on_start(pod);
            }
            ensure!(phase != "Failed", "{name} has failed: {}", cause_of_failure(&status));
            let is_ready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
            Ok(is_ready || phase == "Succeeded")
        });
        tokio::select! {
            ready = ready => ready,
            refusal = self.refusal(&uid, &REFUSALS) => bail!("{name} cannot start: {}", refusal?),
        }
    }

    /// Passes on the warnings of the pod with this uid, until `work` ends.
    pub(crate) async fn with_warnings<T>(
        &self,
        uid: Option<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            done = work => done,
            Some(refusal) = OptionFuture::from(uid.as_ref().map(|uid| self.refusal(uid, &[LOST]))) => bail!(refusal?),
        }
    }

    /// Waits for a pod of this name that is not on its way out.
    pub(crate) async fn arrival(&self, name: &str) -> Result<Pod> {
        let mut versions = pin!(watch_object(self.api::<Pod>(), name).default_backoff());
        loop {
            if let Some(pod) = next(&mut versions).await?.filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
                return Ok(pod);
            }
        }
    }

    pub(crate) async fn gone<K: Kind>(&self, object: &K) -> Result<()> {
        let mut versions = pin!(watch_object(self.api::<K>(), &object.name_any()).default_backoff());
        while next(&mut versions).await?.is_some_and(|found| found.uid() == object.uid()) {}
        Ok(())
    }

    pub(crate) async fn until<K: Kind>(&self, mut object: K, goal: impl Fn(&K) -> Result<bool>) -> Result<K> {
        let (name, uid) = (qualified_name(&object), object.uid());
        let mut versions = pin!(watch_object(self.api::<K>(), &object.name_any()).default_backoff());
        loop {
            ensure!(object.meta().deletion_timestamp.is_none(), "{name} is being deleted");
            if goal(&object)? {
                return Ok(object);
            }
            let version = next(&mut versions).await?.filter(|found| found.uid() == uid);
            object = version.with_context(|| format!("{name} has been deleted"))?;
        }
    }

    async fn refusal(&self, uid: &str, reasons: &[&str]) -> Result<String> {
        let own = watcher::Config::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
        let mut events = pin!(watcher(self.api::<Event>(), own).default_backoff().applied_objects());
        let mut said = HashSet::new();
        loop {
            let Event { reason, message, .. } = next(&mut events).await?;
            let message = message.unwrap_or_default();
            if reason.is_some_and(|reason| reasons.contains(&&*reason)) {
                return Ok(message);
            }
            if said.insert(message.clone()) {
                self.screen.warn(&message);
            }
        }
    }
}

/// A watch mends itself, unless the API server refuses it.
async fn next<T>(watch: &mut (impl Stream<Item = watcher::Result<T>> + Unpin)) -> Result<T> {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    loop {
        match watch.next().await.context("the watch has ended")? {
            Ok(item) => return Ok(item),
            Err(InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error)) if is_refusal(&error) => {
                return Err(error.into());
            }
            Err(watcher::Error::WatchError(status)) if status.is_forbidden() => bail!("{}", status.message),
            Err(_) => {}
        }
    }
}

fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 400..=404))
}

fn cause_of_failure(status: &PodStatus) -> String {
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let ends = containers.filter_map(|container| {
        let end = container.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code != 0)?;
        let words = end.message.as_ref().or(end.reason.as_ref()).map_or("", |words| words.trim());
        Some(format!("container {} ended with {} ({words})", container.name, end.exit_code))
    });
    Vec::from_iter(status.message.clone().into_iter().chain(ends)).join("; ")
}
