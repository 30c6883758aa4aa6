//! Upstream's Sandboxes, templates, pools and claims.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Namespace, Pod, Spec, kubectl};

/// The Python image with upstream's own server at `/sandboxd`.
pub const SANDBOXD: &str = "lab.test/sandboxd:latest";
const EXTENSIONS: &str = "extensions.agents.x-k8s.io/v1beta1";

pub fn has_agent_sandbox() -> Result<bool> {
    Ok(!kubectl(&["get", "crd", "sandboxes.agents.x-k8s.io", "--ignore-not-found", "-o=name"])?.is_empty())
}

impl Spec {
    /// A Sandbox of this pod's name.
    pub fn sandbox(&self) -> Value {
        self.within("agents.x-k8s.io/v1beta1", "Sandbox")
    }

    /// A SandboxTemplate, with upstream's default NetworkPolicy.
    pub fn template(&self) -> Value {
        self.within(EXTENSIONS, "SandboxTemplate")
    }

    /// One whose pods anyone can reach.
    pub fn open_template(&self) -> Value {
        let mut template = self.template();
        template["spec"]["networkPolicyManagement"] = "Unmanaged".into();
        template
    }

    fn within(&self, version: &str, kind: &str) -> Value {
        let pod = json!({"metadata": {"annotations": self.0["metadata"]["annotations"]}, "spec": self.0["spec"]});
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": self.name()}, "spec": {"podTemplate": pod}})
    }
}

impl Namespace {
    /// Applies a template and a pool of its name, and does not wait.
    pub fn submit_pool(&self, template: Value, replicas: usize) -> Result<()> {
        let (metadata, spec) =
            (&template["metadata"], json!({"replicas": replicas, "sandboxTemplateRef": template["metadata"]}));
        let pool = json!({"apiVersion": EXTENSIONS, "kind": "SandboxWarmPool", "metadata": metadata, "spec": spec});
        self.apply(json!({"apiVersion": "v1", "kind": "List", "items": [template, pool]}))
    }

    pub fn await_pool(&self, name: &str) -> Result<()> {
        let is_full = |pool: &Value| (pool["status"]["readyReplicas"] == pool["spec"]["replicas"]).then_some(());
        self.watch(&["sandboxwarmpool", name], &format!("pool {name} to fill"), is_full)
    }

    /// Gives the claimed Sandbox's pod, which has the Sandbox's name.
    pub fn claim(&self, pool: &str, name: &str, annotations: Value) -> Result<Pod<'_>> {
        let spec = json!({"warmPoolRef": {"name": pool}, "additionalPodMetadata": {"annotations": annotations}});
        self.apply(
            json!({"apiVersion": EXTENSIONS, "kind": "SandboxClaim", "metadata": {"name": name}, "spec": spec}),
        )?;
        self.claimed(name)
    }

    pub fn claimed(&self, claim: &str) -> Result<Pod<'_>> {
        let sandbox = |claim: &Value| claim["status"]["sandbox"]["name"].as_str().map(String::from);
        self.pod_of(&self.watch(&["sandboxclaim", claim], &format!("claim {claim} to have a Sandbox"), sandbox)?, "")
    }

    /// Waits until a Sandbox has a ready pod with another uid than this.
    pub fn pod_of(&self, sandbox: &str, not: &str) -> Result<Pod<'_>> {
        let named = format!("--field-selector=metadata.name={sandbox}");
        let is_new = |pod: &Value| {
            (pod["metadata"]["uid"] != not && pod["metadata"]["deletionTimestamp"].is_null()).then_some(())
        };
        self.watch(&["pods", &named], &format!("Sandbox {sandbox} to have a new pod"), is_new)?;
        self.adopt(sandbox)?.ready()
    }

    /// Does not wait.
    pub fn set_mode(&self, sandbox: &str, mode: &str) -> Result<()> {
        self.patch_sandbox(sandbox, json!({"operatingMode": mode}))
    }

    pub fn patch_sandbox(&self, sandbox: &str, spec: Value) -> Result<()> {
        self.kubectl(&["patch", "sandbox", sandbox, "--type=merge", "-p", &json!({"spec": spec}).to_string()]).map(drop)
    }

    pub fn suspend(&self, sandbox: &str) -> Result<()> {
        self.plugin(&["tiffin", "suspend", sandbox])?.success().map(drop).context("cannot suspend")
    }

    pub fn resume(&self, sandbox: &str) -> Result<Pod<'_>> {
        self.plugin(&["tiffin", "resume", sandbox])?.success().context("cannot resume")?;
        self.adopt(sandbox)?.ready()
    }

    /// Before [`Self::empty`], or upstream would make new pods.
    pub fn delete_sandboxes(&self) -> Result<()> {
        ["sandboxwarmpools,sandboxclaims", "sandboxes"]
            .iter()
            .try_for_each(|kinds| self.kubectl(&["delete", kinds, "--all"]).map(drop))
    }
}
