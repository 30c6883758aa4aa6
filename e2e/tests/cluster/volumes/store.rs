//! A directory of the node that one test owns, and the persistent volumes in it.

use anyhow::Result;
use serde_json::{Value, json};
use tiffin_e2e::{Namespace, kubectl, node};

/// Everything in it is removed when it is dropped.
pub struct Store<'a> {
    namespace: &'a Namespace,
    pub path: String,
}

impl<'a> Store<'a> {
    pub fn create(namespace: &'a Namespace, script: &str) -> Result<Self> {
        let store = Self { namespace, path: format!("/var/tmp/{}", namespace.name()) };
        node::sh(&format!("mkdir {0}; cd {0}; {script}", store.path))?;
        Ok(store)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        node::sh(&format!("cd {}; {script}", self.path))
    }

    /// The names, times of change and hashes of everything below these paths.
    pub fn fingerprint(&self, paths: &str) -> Result<String> {
        self.sh(&format!("find {paths} -printf '%p %C@\\n' -type f -exec sha256sum {{}} +"))
    }

    pub fn host_path(&self, volume: &str, name: &str) -> Value {
        json!({"name": volume, "hostPath": {"path": format!("{}/{name}", self.path)}})
    }

    /// A pod's volume: the claim of a local persistent volume at the entry `name`.
    pub fn claim(&self, name: &str, mode: &str) -> Result<Value> {
        let (namespace, size) = (self.namespace.name(), json!({"storage": "1Gi"}));
        let (volume, anywhere) =
            (format!("{namespace}-{name}"), json!([{"key": "kubernetes.io/os", "operator": "Exists"}]));
        let persistent = json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume, "labels": {"test": namespace}},
            "spec": {
                "accessModes": ["ReadWriteOnce"], "volumeMode": mode, "capacity": size,
                "local": {"path": format!("{}/{name}", self.path)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": anywhere}]}},
            },
        });
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": format!("{name}-claim")},
            "spec": {"accessModes": ["ReadWriteOnce"], "volumeMode": mode, "resources": {"requests": size}, "volumeName": volume},
        });
        self.namespace.apply(json!({"apiVersion": "v1", "kind": "List", "items": [persistent, claim]}))?;
        Ok(json!({"name": name, "persistentVolumeClaim": {"claimName": format!("{name}-claim")}}))
    }
}

impl Drop for Store<'_> {
    fn drop(&mut self) {
        let _ = kubectl(&["delete", "pv", "--wait=false", &format!("--selector=test={}", self.namespace.name())]);
        let _ = self.sh(
            r#"findmnt --raw --noheadings --output TARGET | grep "^$PWD/" | xargs -r umount --lazy
            losetup --raw --noheadings --output NAME,BACK-FILE | grep " $PWD/" | cut -d' ' -f1 | xargs -r losetup --detach
            rm -r "$PWD""#,
        );
    }
}
