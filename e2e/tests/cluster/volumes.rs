//! Every kind of volume, under runc, under tiffin and in a fork.

mod host;
mod own;
pub mod store;

use serde_json::{Value, json};
use tiffin_e2e::Spec;

use crate::subject;

/// A subject that has the helpers of `volumes/helpers.py`, and is ready only once it serves.
fn spec(name: &str, volumes: Value, mounts: Value) -> Spec {
    let spec = subject::spec(name).with_main("args", [include_str!("volumes/helpers.py")]);
    let serves = json!({"tcpSocket": {"port": subject::PORT}, "periodSeconds": 1, "failureThreshold": 300});
    spec.with_main("startupProbe", serves).with("volumes", volumes).with_main("volumeMounts", mounts)
}

fn as_user(spec: Spec) -> Spec {
    spec.with("securityContext", json!({"runAsUser": 1000, "runAsGroup": 1001, "fsGroup": 2000}))
}
