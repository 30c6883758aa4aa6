//! `kubectl tiffin suspend` and `resume`

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tiffin_api::sandbox::Mode;
use tiffin_api::{Sandbox, gke, is_runtime_class};

use crate::names;
use crate::screen::qualified_name;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Target {
    /// A Sandbox of agent-sandbox.
    #[arg(value_parser = names::sandbox)]
    sandbox: String,
}

impl Target {
    pub async fn suspend(self, session: &Session) -> Result<()> {
        let sandbox: Sandbox = session.get(&self.sandbox).await?;
        let (name, pod) = (qualified_name(&sandbox), session.api::<Pod>().get_opt(&sandbox.pod_name()).await?);
        let class = pod.as_ref().map(|pod| pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_deref()));
        ensure!(
            class.is_none_or(|it| it.is_some_and(is_runtime_class)),
            "{name} has no tiffin pod, and would lose its memory"
        );
        let sandbox = patch(session, &sandbox, json!({"operatingMode": Mode::Suspended})).await?;
        session.screen.progress(format!("waiting for the state of {name} to be stored"));
        let suspended = session.until(sandbox, |sandbox| {
            ensure!(sandbox.spec.operating_mode == Mode::Suspended, "{name} has been resumed meanwhile");
            Ok(sandbox.is("Suspended"))
        });
        let sandbox = session.with_warnings(pod.and_then(|pod| pod.uid()), suspended).await?;
        session.screen.result(&sandbox, "suspended")
    }

    pub async fn resume(self, session: &Session) -> Result<()> {
        let mut sandbox: Sandbox = session.get(&self.sandbox).await?;
        if sandbox.spec.operating_mode == Mode::Suspended {
            sandbox = forget_named_snapshot(session, sandbox).await?;
        }
        let sandbox = patch(session, &sandbox, json!({"operatingMode": Mode::Running})).await?;
        session.screen.progress(format!("waiting for the new pod of {}", qualified_name(&sandbox)));
        session.ready(session.arrival(&sandbox.pod_name()).await?, |_| ()).await?;
        let sandbox = session.until(sandbox, |sandbox| Ok(sandbox.is("Ready") || sandbox.is("Finished"))).await?;
        session.screen.result(&sandbox, "resumed")
    }
}

/// GKE's client leaves its annotation behind after a restore, and that would come before the suspended state.
async fn forget_named_snapshot(session: &Session, sandbox: Sandbox) -> Result<Sandbox> {
    if !sandbox.pod_annotations().contains_key(gke::SNAPSHOT_NAME) {
        return Ok(sandbox);
    }
    let without = json!({"annotations": {gke::SNAPSHOT_NAME: null}});
    if let Some(claim) = sandbox.owner_references().iter().find(|owner| owner.kind == "SandboxClaim") {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("extensions.agents.x-k8s.io", "v1beta1", &claim.kind));
        let claims = Api::<DynamicObject>::default_namespaced_with(session.client.clone(), &kind);
        let change = Patch::Merge(json!({"spec": {"additionalPodMetadata": without}}));
        claims.patch(&claim.name, &Default::default(), &change).await.context("cannot change its claim")?;
    }
    patch(session, &sandbox, json!({"podTemplate": {"metadata": without}})).await
}

async fn patch(session: &Session, sandbox: &Sandbox, spec: Value) -> Result<Sandbox> {
    let change = Patch::Merge(json!({"metadata": {"uid": sandbox.uid()}, "spec": spec}));
    let patched = session.api().patch(&sandbox.name_any(), &Default::default(), &change).await;
    patched.with_context(|| format!("cannot change {}", qualified_name(sandbox)))
}
