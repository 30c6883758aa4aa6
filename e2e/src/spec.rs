//! Pod manifests.

use serde_json::{Value, json};

pub const BUSYBOX: &str = "lab.test/busybox:latest";
pub const PYTHON: &str = "lab.test/python:latest";

/// A tiffin pod with one container, `main`, that never restarts.
#[derive(Clone, Debug)]
pub struct Spec(pub Value);

pub fn container(name: &str, image: &str, command: &[&str]) -> Value {
    json!({"name": name, "image": image, "imagePullPolicy": "Never", "command": command})
}

/// A script that only waits, and ends as soon as it is told to.
pub const IDLE: &str = "trap exit TERM; sleep 86400 & wait";

/// A container that runs a script, with these further fields.
pub fn shell(name: &str, script: &str, mut fields: Value) -> Value {
    for (field, value) in container(name, BUSYBOX, &["sh", "-c", script]).as_object().into_iter().flatten() {
        fields[field] = value.clone();
    }
    fields
}

impl Spec {
    pub fn new(name: &str, image: &str, command: &[&str]) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "runtimeClassName": "tiffin",
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "containers": [container("main", image, command)],
            },
        }))
    }

    pub fn shell(name: &str, script: &str) -> Self {
        Self::new(name, BUSYBOX, &["sh", "-c", script])
    }

    pub fn python(name: &str, program: &str) -> Self {
        Self::new(name, PYTHON, &["python3", "-u", "-c", program])
    }

    pub fn idle(name: &str) -> Self {
        Self::shell(name, IDLE)
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// The same containers under another name, with no annotation but `fork-from`.
    pub fn fork(&self, name: &str) -> Self {
        self.bare(name).annotate("tiffin.dev/fork-from", self.name())
    }

    /// The same containers under another name, with no annotation but `restore-from`.
    pub fn restore(&self, snapshot: &str, name: &str) -> Self {
        self.bare(name).annotate("tiffin.dev/restore-from", snapshot)
    }

    fn bare(&self, name: &str) -> Self {
        let mut copy = self.clone();
        copy.0["metadata"] = json!({"name": name});
        copy
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Sets a field of the pod's spec.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][field] = value.into();
        self
    }

    /// Sets a field of the main container.
    pub fn with_main(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"]["containers"][0][field] = value.into();
        self
    }

    /// Adds a container after the main one.
    pub fn beside(mut self, container: Value) -> Self {
        self.0["spec"]["containers"].as_array_mut().expect("a pod has containers").push(container);
        self
    }

    pub fn memory_limit(self, limit: &str) -> Self {
        self.with_main("resources", json!({"limits": {"memory": limit}}))
    }

    pub fn under_runc(self) -> Self {
        self.with("runtimeClassName", Value::Null)
    }

    pub fn named(mut self, name: &str) -> Self {
        self.0["metadata"]["name"] = name.into();
        self
    }

    /// The same pod under runc, as `NAME-runc`.
    pub fn control(&self) -> Self {
        let mut control = self.clone().named(&format!("{}-runc", self.name())).under_runc();
        if let Some(annotations) = control.0["metadata"]["annotations"].as_object_mut() {
            annotations.retain(|key, _| !key.starts_with("tiffin.dev/"));
        }
        control
    }
}
