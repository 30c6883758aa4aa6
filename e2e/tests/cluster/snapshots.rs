//! Snapshots, through kubectl and its plugins.

pub mod crashes;
mod files;
mod resource;
mod restores;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tiffin_e2e::{Namespace, Pod, eventually, node};

/// Has a directory for each namespace.
pub const STORE: &str = "/var/lib/tiffin/snapshots";
pub const DIGEST_BALLAST: &str = "md5sum /dev/shm/ballast";

/// Fills memory with bytes that cannot be compressed, and gives their digest.
pub fn add_ballast(pod: &Pod, mebibytes: u64) -> Result<String> {
    pod.sh(&format!("dd if=/dev/urandom of=/dev/shm/ballast bs=1M count={mebibytes}; {DIGEST_BALLAST}"))
}

pub fn submit_snapshot(namespace: &Namespace, name: &str, spec: Value) -> Result<()> {
    namespace.apply(
        json!({"apiVersion": "tiffin.dev/v1alpha1", "kind": "Snapshot", "metadata": {"name": name}, "spec": spec}),
    )
}

/// Waits until a snapshot is stored or has failed, and gives which, with the message.
pub fn verdict(namespace: &Namespace, name: &str) -> Result<String> {
    eventually(&format!("snapshot {name} to be stored or to fail"), || {
        let ready = "-o=jsonpath={.status.conditions[0].reason}: {.status.conditions[0].message}";
        let ready = namespace.kubectl(&["get", "snapshot", name, ready])?;
        ensure!(ready.starts_with("Stored") || ready.starts_with("Failed"), "it is {ready}");
        Ok(ready)
    })
}

/// Waits for an event with this reason, and gives its message.
fn event(namespace: &Namespace, snapshot: &str, reason: &str) -> Result<String> {
    let own = format!("--field-selector=involvedObject.kind=Snapshot,involvedObject.name={snapshot},reason={reason}");
    eventually(&format!("snapshot {snapshot} to have the event {reason}"), || {
        let message = namespace.kubectl(&["get", "events", &own, "-o=jsonpath={..message}"])?;
        ensure!(!message.is_empty());
        Ok(message)
    })
}

pub fn await_objects(namespace: &Namespace, expected: &[&str]) -> Result<()> {
    eventually(&format!("only {expected:?} to be left"), || {
        let names = namespace.kubectl(&["get", "pods,snapshots", "-o=name"])?;
        ensure!(names.lines().eq(expected.iter().copied()), "there are {names:?}");
        Ok(())
    })
}

/// How many files the node's store has for the namespace.
fn stored_files(namespace: &Namespace) -> Result<u64> {
    Ok(node::sh(&format!("find {STORE} -path '{STORE}/{}/*' -type f | wc -l", namespace.name()))?.parse()?)
}

pub fn await_no_stored_files(namespace: &Namespace) -> Result<()> {
    eventually("the node to have none of the namespace's files", || {
        ensure!(stored_files(namespace)? == 0);
        Ok(())
    })
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|words| text.contains(words)), "{text:?} lacks one of {words:?}");
}
