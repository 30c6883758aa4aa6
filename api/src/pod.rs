//! Whether a pod has a VM that can be asked for something.

use k8s_openapi::api::core::v1::Pod;

use crate::is_runtime_class;

/// The error is a sentence about the pod.
pub fn check_running(pod: &Pod) -> Result<(), &'static str> {
    if !pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_deref()).is_some_and(is_runtime_class) {
        return Err("it is not a tiffin pod");
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return Err("it is being deleted");
    }
    match pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
        Some("Running") => Ok(()),
        Some("Succeeded" | "Failed") => Err("it has stopped"),
        _ => Err("it is not running yet"),
    }
}
