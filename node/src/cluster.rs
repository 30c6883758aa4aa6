//! This node's view of the Kubernetes API: its own pods and Snapshots, and all namespaces.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event, EventSource, Namespace, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ListParams, ObjectMeta, Patch};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tiffin_api::snapshot::Condition;
use tiffin_api::{Sandbox, Snapshot, sandbox};
use tiffin_proto::node::{PodRef, SandboxRef};
use tokio::sync::watch;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cluster {
    client: Client,
    node: String,
    pods: Store<Pod>,
    namespaces: Store<Namespace>,
    snapshots: Store<Snapshot>,
    changes: watch::Sender<()>,
}

impl Cluster {
    /// Does not wait for the API server, which pods that are made through the CRI do not need.
    pub async fn watch(node: &str) -> Result<Self> {
        let client = Client::try_default().await.context("cannot configure the Kubernetes client")?;
        let changes = watch::Sender::new(());
        let pods = mirror(&client, watcher::Config::default().fields(&on_node(node)), changes.clone());
        let namespaces = mirror(&client, watcher::Config::default(), changes.clone());
        let snapshots = mirror(&client, watcher::Config::default().fields(&taken_on(node)), changes.clone());
        Ok(Self { client, node: node.into(), pods, namespaces, snapshots, changes })
    }

    /// Wakes whenever one of them changes.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn cached_pods(&self) -> Vec<Arc<Pod>> {
        self.pods.state()
    }

    pub fn cached_by_name(&self, namespace: &str, name: &str) -> Option<Arc<Pod>> {
        self.pods.get(&ObjectRef::new(name).within(namespace))
    }

    pub fn cached(&self, pod: &PodRef) -> Option<Arc<Pod>> {
        self.cached_by_name(&pod.namespace, &pod.name).filter(|found| has_uid(found, &pod.uid))
    }

    pub async fn fetch_by_name(&self, namespace: &str, name: &str) -> Result<Option<Arc<Pod>>> {
        let pod = in_time(Api::namespaced(self.client.clone(), namespace).get_opt(name)).await;
        Ok(pod.with_context(|| format!("cannot read pod {namespace}/{name} from the API server"))?.map(Arc::new))
    }

    /// `None` if the pod is gone, even if another has its name.
    pub async fn pod(&self, pod: &PodRef) -> Result<Option<Arc<Pod>>> {
        match self.cached(pod) {
            Some(found) => Ok(Some(found)),
            None => Ok(self.fetch_by_name(&pod.namespace, &pod.name).await?.filter(|found| has_uid(found, &pod.uid))),
        }
    }

    pub async fn namespace(&self, name: &str) -> Result<Arc<Namespace>> {
        if let Some(found) = self.namespaces.get(&ObjectRef::new(name)) {
            return Ok(found);
        }
        let namespace = in_time(Api::all(self.client.clone()).get(name)).await;
        namespace.map(Arc::new).with_context(|| format!("cannot read namespace {name} from the API server"))
    }

    /// The uids by which the kubelet knows this node's pods, as far as the watch has seen them.
    pub fn cached_uids(&self) -> Vec<String> {
        self.pods.state().iter().filter_map(|pod| kubelet_uid(&pod.metadata)).collect()
    }

    pub async fn fetch_uids(&self) -> Result<Vec<String>> {
        let on_node = ListParams::default().fields(&on_node(&self.node));
        let pods = in_time(Api::<Pod>::all(self.client.clone()).list_metadata(&on_node)).await;
        Ok(pods.context("cannot list this node's pods")?.iter().filter_map(|pod| kubelet_uid(&pod.metadata)).collect())
    }

    pub fn cached_snapshots(&self) -> Vec<Arc<Snapshot>> {
        self.snapshots.state()
    }

    pub fn cached_snapshot(&self, namespace: &str, name: &str) -> Option<Arc<Snapshot>> {
        self.snapshots.get(&ObjectRef::new(name).within(namespace))
    }

    pub async fn fetch_snapshot(&self, namespace: &str, name: &str) -> Result<Arc<Snapshot>> {
        let found = in_time(Api::namespaced(self.client.clone(), namespace).get_opt(name)).await;
        let found = found.context("cannot read it from the API server")?;
        found.map(Arc::new).with_context(|| format!("it does not exist in namespace {namespace:?}"))
    }

    pub async fn fetch_snapshot_uids(&self) -> Result<Vec<String>> {
        let on_node = ListParams::default().fields(&taken_on(&self.node));
        let snapshots = in_time(Api::<Snapshot>::all(self.client.clone()).list_metadata(&on_node)).await;
        Ok(snapshots.context("cannot list this node's Snapshots")?.iter().filter_map(ResourceExt::uid).collect())
    }

    /// Those that the Sandbox with this uid may start from, on any node.
    pub async fn fetch_snapshots_of(&self, namespace: &str, sandbox_uid: &str) -> Result<Vec<Snapshot>> {
        let own = ListParams::default().labels(&format!("{}={sandbox_uid}", sandbox::UID));
        let snapshots = in_time(Api::namespaced(self.client.clone(), namespace).list(&own)).await;
        Ok(snapshots.context("cannot list its Sandbox's Snapshots")?.items)
    }

    /// Gives the one that is there, if its name is taken.
    pub async fn create_snapshot(&self, namespace: &str, snapshot: &Snapshot) -> Result<Snapshot> {
        let snapshots = Api::namespaced(self.client.clone(), namespace);
        let create = async {
            match snapshots.create(&Default::default(), snapshot).await {
                Err(kube::Error::Api(status)) if status.code == 409 => snapshots.get(&snapshot.name_any()).await,
                created => created,
            }
        };
        in_time(create).await.context("cannot create its Snapshot")
    }

    /// `None` if it is gone or going, even if another has its name.
    pub async fn fetch_sandbox(
        &self,
        namespace: &str,
        SandboxRef { name, uid }: &SandboxRef,
    ) -> Result<Option<Sandbox>> {
        let found = in_time(Api::<Sandbox>::namespaced(self.client.clone(), namespace).get_opt(name)).await;
        let found = found.with_context(|| format!("cannot read Sandbox {namespace}/{name} from the API server"))?;
        Ok(found.filter(|it| it.metadata.uid.as_ref() == Some(uid) && it.metadata.deletion_timestamp.is_none()))
    }

    pub async fn set_condition(&self, pod: &PodRef, condition: Condition) -> Result<()> {
        let patch = serde_json::json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let patched = in_time(pods.patch_status(&pod.name, &Default::default(), &Patch::Strategic(patch))).await;
        patched.map(drop).context("cannot set the pod's condition")
    }

    /// Fails with a conflict if it has changed since it was read.
    pub async fn patch_status(&self, snapshot: &Snapshot, status: &serde_json::Value) -> Result<Snapshot> {
        let patch = serde_json::json!({"metadata": {"resourceVersion": snapshot.resource_version()}, "status": status});
        let snapshots = Api::namespaced(self.client.clone(), &snapshot.namespace().unwrap_or_default());
        in_time(snapshots.patch_status(&snapshot.name_any(), &Default::default(), &Patch::Merge(patch))).await
    }

    pub fn warn(&self, pod: &PodRef, reason: String, message: String) {
        let PodRef { namespace, name, uid } = pod.clone();
        let metadata =
            ObjectMeta { namespace: Some(namespace), name: Some(name), uid: Some(uid), ..Default::default() };
        self.announce(Pod { metadata, ..Default::default() }.object_ref(&()), "Warning", reason, message);
    }

    /// Records an event, without making anyone wait for it.
    pub fn announce(&self, object: ObjectReference, kind: &str, reason: String, message: String) {
        let [what, namespace, name] =
            [&object.kind, &object.namespace, &object.name].map(|it| it.clone().unwrap_or_default());
        eprintln!("{what} {namespace}/{name}: {reason}: {message:?}");
        let events = Api::<Event>::namespaced(self.client.clone(), &namespace);
        let now = SystemTime::now().try_into().ok().map(Time);
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("tiffin-".into()), ..Default::default() },
            involved_object: object,
            type_: Some(kind.into()),
            reason: Some(reason),
            message: Some(message),
            source: Some(EventSource { component: Some("tiffin".into()), host: Some(self.node.clone()) }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        tokio::spawn(async move {
            if let Err(error) = in_time(events.create(&Default::default(), &event)).await {
                eprintln!("cannot record an event: {error:#}");
            }
        });
    }
}

fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

fn taken_on(node: &str) -> String {
    format!("status.source.node={node}")
}

fn has_uid(pod: &Pod, uid: &str) -> bool {
    pod.metadata.uid.as_deref() == Some(uid)
}

/// The API holds only a mirror of a static pod, under a uid of its own.
fn kubelet_uid(pod: &ObjectMeta) -> Option<String> {
    let mirrored = pod.annotations.as_ref().and_then(|all| all.get("kubernetes.io/config.mirror"));
    mirrored.or(pod.uid.as_ref()).cloned()
}

async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(TIMEOUT, request).await.context("no answer")??)
}

fn mirror<K>(client: &Client, config: watcher::Config, changes: watch::Sender<()>) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), config).default_backoff();
    let events = events.modify(|object| object.managed_fields_mut().clear()).reflect(writer);
    tokio::spawn(events.for_each(move |event| {
        match event {
            Ok(_) => changes.send_replace(()),
            Err(error) => eprintln!("cannot watch {}: {error}", K::plural(&())),
        }
        std::future::ready(())
    }));
    store
}
