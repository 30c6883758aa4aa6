//! What surrounds each command: kubectl's flags, a deadline, and the removal of what it leaves unfinished.

use std::cell::RefCell;
use std::fmt::Debug;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tiffin_api::duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::names;
use crate::screen::{Format, Screen, explain};

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "kubectl's options")]
pub struct Flags {
    /// The default is the context's.
    #[arg(short, long, global = true, value_parser = names::plain)]
    namespace: Option<String>,
    /// The kubeconfig's context to use.
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster to use.
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use.
    #[arg(long, global = true)]
    user: Option<String>,
    /// The default is KUBECONFIG, or ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate. It can be repeated.
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// Print the result in this format.
    #[arg(short, long, global = true, ignore_case = true)]
    output: Option<Format>,
    /// How long the whole command may take. 0 is for ever.
    #[arg(long, global = true, default_value = "10m", value_parser = duration::parse)]
    timeout: Duration,
}

/// A kind of object that lives in a namespace.
pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + 'static
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + 'static
{
}

pub struct Session {
    pub(crate) client: Client,
    pub(crate) screen: Screen,
    pub(crate) timeout: Option<Duration>,
    unfinished: RefCell<Vec<Created>>,
}

struct Created {
    kind: ApiResource,
    name: String,
    uid: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags, command: impl AsyncFnOnce(&Session) -> Result<()>) -> ExitCode {
    let outcome = async {
        let session = Session::open(flags).await.context("cannot configure the Kubernetes client")?;
        let outcome = session.supervise(command(&session)).await;
        session.remove_unfinished().await;
        outcome
    };
    match outcome.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", explain(&error));
            ExitCode::FAILURE
        }
    }
}

impl Session {
    async fn open(flags: Flags) -> Result<Self> {
        let options = KubeConfigOptions { context: flags.context, cluster: flags.cluster, user: flags.user };
        let mut config = match (flags.kubeconfig, [&options.context, &options.cluster, &options.user]) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            (None, [None, None, None]) => Config::infer().await?,
            (None, _) => Config::from_kubeconfig(&options).await?,
        };
        config.default_namespace = flags.namespace.unwrap_or(config.default_namespace);
        if flags.impersonate.is_some() || !flags.as_group.is_empty() {
            config.auth_info.impersonate = flags.impersonate;
            config.auth_info.impersonate_groups = Some(flags.as_group);
        }
        Ok(Self {
            client: config.try_into()?,
            screen: Screen::new(flags.output),
            timeout: Some(flags.timeout).filter(|timeout| !timeout.is_zero()),
            unfinished: RefCell::default(),
        })
    }

    async fn supervise(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        let [interrupt, terminate, hangup] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let what = tokio::select! {
            outcome = command => return outcome,
            () = sleep(limit) => format!("timed out after {limit:?}"),
            _ = interrupt.recv() => "interrupted".into(),
            _ = terminate.recv() => "terminated".into(),
            _ = hangup.recv() => "hung up".into(),
        };
        Err(anyhow!("{what} while {}", self.screen.activity()))
    }

    pub(crate) fn api<K: Kind>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    /// The object is deleted when the command ends, unless it is kept.
    pub(crate) async fn create<K: Kind>(&self, object: &K) -> Result<K> {
        let created = self.api().create(&Default::default(), object).await;
        let created: K = created.with_context(|| format!("cannot create the {}", K::kind(&())))?;
        let kind = ApiResource::erase::<K>(&());
        self.unfinished.borrow_mut().push(Created { kind, name: created.name_any(), uid: created.uid() });
        Ok(created)
    }

    pub(crate) fn keep(&self, object: &impl Kind) {
        self.unfinished.borrow_mut().retain(|created| created.uid != object.uid());
    }

    async fn remove_unfinished(&self) {
        self.screen.clear();
        for Created { kind, name, uid } in self.unfinished.take().into_iter().rev() {
            let api = Api::<DynamicObject>::default_namespaced_with(self.client.clone(), &kind);
            let same = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
            let error = match timeout(REMOVAL_TIMEOUT, api.delete(&name, &same)).await {
                Ok(Ok(_)) => continue,
                Ok(Err(kube::Error::Api(status))) if status.is_not_found() || status.is_conflict() => continue,
                Ok(Err(error)) => error.into(),
                Err(error) => error.into(),
            };
            self.screen.warn(&format!("cannot delete {} {name}: {}", kind.kind, explain(&error)));
        }
    }
}
