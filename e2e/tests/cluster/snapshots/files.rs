//! Exported snapshots, and those that are damaged or ask for too much.
//!
//! Namespaces share no chunk, so a second one stands for another cluster.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{Namespace, Spec, node, scenario, short_or_long};

use super::{DIGEST_BALLAST, STORE, add_ballast, assert_says, await_objects, stored_files};
use crate::volumes::store::Store;

/// Someone who has the role `edit` in one namespace, and no other right.
const AS_EDITOR: &str = "--as=editor";

#[test]
fn s11_an_export_restores_elsewhere_and_no_damaged_copy_does() -> Result<()> {
    scenario("s11", |namespace| {
        let directory = tempfile::tempdir()?;
        let file = &format!("{}/a pod.tar", directory.path().display());
        let mut ordinary = Spec::idle("source").memory_limit("128Mi").with("automountServiceAccountToken", json!(null));
        ordinary.0["metadata"]["labels"] = json!({"app": "source"});
        let restricted = json!({
            "runAsUser": 1000, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        });
        let source = namespace.start(ordinary.with_main("securityContext", restricted))?;
        let digest = add_ballast(&source, 2)?;
        let checkpoint = ["checkpoint", "pod/Source", "--name=saved", "--export", file, "-o", "name"];
        let exported = namespace.plugin(&checkpoint)?;
        assert_eq!(exported.stderr, "", "only a terminal shows progress");
        assert_eq!(exported.success()?, "snapshot.tiffin.dev/saved");
        assert_eq!(fs::metadata(file)?.permissions().mode() & 0o777, 0o600);
        assert_says(&namespace.plugin(&checkpoint)?.failure()?, &["exists", "--overwrite"]);
        if short_or_long(false, true) {
            let first = fs::read(file)?;
            source.delete()?;
            namespace.plugin(&["tiffin", "export", "saved", file, "--overwrite"])?.success()?;
            assert!(fs::read(file)? == first, "an export without the source differs");
        }

        is_refused_once_damaged_on_the_node(namespace, file)?;
        assert_eq!(directory.path().read_dir()?.count(), 1, "a failed export leaves no file");
        namespace.empty()?;

        let elsewhere = Namespace::create("s11-elsewhere")?;
        elsewhere.kubectl(&[
            "label",
            "namespace",
            elsewhere.name(),
            "pod-security.kubernetes.io/enforce=restricted",
        ])?;
        elsewhere.kubectl(&["create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor"])?;
        refuses_damaged_copies(&elsewhere, file)?;
        let restored = elsewhere.plugin(&["tiffin", "restore", "--from", file, "--name=moved", AS_EDITOR])?;
        assert_says(&restored.stderr, &["label app", "token", "imported as snapshot.tiffin.dev/moved-"]);
        assert_eq!(restored.success()?, "pod/moved restored");
        assert_eq!(elsewhere.kubectl(&["get", "pods", "-o=name"])?, "pod/moved");
        let script = format!("{DIGEST_BALLAST}; hostname; find /var/run/secrets /run/secrets -name token || true");
        assert_eq!(elsewhere.adopt("moved")?.sh(&script)?, format!("{digest}\nmoved"));
        elsewhere.empty()
    })
}

#[test]
#[ignore = "long"]
fn s11_damage_in_a_large_snapshot_ends_the_pod_that_runs_from_it() -> Result<()> {
    scenario("s11-large", |namespace| {
        let spec = Spec::idle("source").with("restartPolicy", "Always");
        let source = namespace.start(spec.clone())?;
        source
            .sh("dd if=/dev/urandom of=/ballast bs=1M count=8; for n in $(seq 16); do cat /ballast; done >/copies")?;
        source.checkpoint("saved")?;
        damage_the_largest_chunk(namespace)?;
        let pod = namespace.submit(spec.restore("saved", "damaged"))?;
        assert_says(&pod.event("cannot restore snapshot")?, &["saved", "is damaged"]);
        assert!(pod.sh("true").is_err());
        Ok(())
    })
}

fn damage_the_largest_chunk(namespace: &Namespace) -> Result<String> {
    node::sh(&format!(
        "cd {STORE}/{}/chunks; printf damage | dd of=$(ls -S | head -n 1) bs=1 seek=1000 conv=notrunc",
        namespace.name()
    ))
}

fn is_refused_once_damaged_on_the_node(namespace: &Namespace, file: &str) -> Result<()> {
    damage_the_largest_chunk(namespace)?;
    let refusal = namespace.plugin(&["tiffin", "restore", "saved", "--name=damaged"])?.failure()?;
    assert_says(&refusal, &["pod/damaged cannot start", "saved", "is damaged"]);
    let started = "--field-selector=involvedObject.name=damaged,reason=Started";
    assert_eq!(namespace.kubectl(&["get", "events", started, "-o=name"])?, "");
    assert_says(&namespace.plugin(&["tiffin", "export", "saved", &format!("{file}.2")])?.failure()?, &["is damaged"]);
    Ok(())
}

fn refuses_damaged_copies(namespace: &Namespace, file: &str) -> Result<()> {
    let (whole, copy) = (fs::read(file)?, &format!("{file}.copy"));
    let refusal = |bytes: &[u8], timeout| {
        fs::write(copy, bytes)?;
        namespace.plugin(&["tiffin", "restore", "--from", copy, "--name=moved", "--timeout", timeout])?.failure()
    };
    assert_says(&refusal(b"text", "5m")?, &["not of a tiffin snapshot"]);
    for length in short_or_long(&[700, whole.len() / 8][..], &[700, whole.len() / 8, whole.len() - 1]) {
        assert_says(&refusal(&whole[..*length], "5m")?, &["damaged"]);
    }
    if short_or_long(false, true) {
        let mut flipped = whole.clone();
        // More than the padding between two entries.
        flipped[whole.len() / 2..][..1024].iter_mut().for_each(|byte| *byte ^= 1);
        assert_says(&refusal(&flipped, "5m")?, &["damaged"]);
        assert_says(&refusal(&whole, "1s")?, &["timed out"]);
    }
    await_objects(namespace, &[])?;
    assert_eq!(stored_files(namespace)?, 0);
    Ok(())
}

#[test]
fn e9_no_snapshot_or_file_gives_a_pod_a_right() -> Result<()> {
    scenario("e9", |namespace| {
        let directory = tempfile::tempdir()?;
        let file = &format!("{}/greedy.tar", directory.path().display());
        let script =
            "mkdir canary; echo secret >canary/note; truncate -s 1M image; ln -s $(losetup --find --show image) disk";
        let store = Store::create(namespace, script)?;
        let plain = Spec::idle("source").memory_limit("128Mi");
        let greedy = plain
            .clone()
            .with("volumes", json!([store.host_path("canary", "canary"), store.claim("disk", "Block")?]))
            .with_main("volumeMounts", json!([{"name": "canary", "mountPath": "/canary"}]))
            .with_main("volumeDevices", json!([{"name": "disk", "devicePath": "/dev/canary"}]));
        namespace.start(greedy)?.sh("cp /canary/note /dev/shm")?;
        namespace.plugin(&["checkpoint", "source", "--name=greedy", "--export", file])?.success()?;
        assert_eq!(namespace.snapshot("greedy")?["status"]["volumesLeftOut"], json!(["canary", "disk"]));

        let neighbour = Namespace::create("e9-neighbour")?;
        let thief = neighbour.submit(plain.restore("greedy", "thief"))?;
        let path = format!("{}/greedy", namespace.name());
        let pointing = neighbour.submit(plain.restore(&path, "pointing"))?;
        let without = namespace.submit(plain.restore("greedy", "without"))?;
        assert_says(&thief.event("greedy")?, &["does not exist"]);
        pointing.event("in the same namespace")?;
        assert_says(&without.event("canary")?, &["which no container of this pod's spec has"]);
        for pod in [thief, pointing, without] {
            assert_eq!(pod.status()?["phase"], "Pending");
        }
        neighbour.empty()?;

        let restore = ["tiffin", "restore", "--from", file, "--name=copy"];
        let rights =
            ["spec.volumes[canary].hostPath", "spec.volumes[disk].persistentVolumeClaim", "volumeDevices", "--trust"];
        assert_says(&neighbour.plugin(&restore)?.failure()?, &rights);
        let shown = neighbour.plugin(&[&restore[..], &["--dry-run"]].concat())?;
        assert_says(&shown.stderr, &rights);
        assert_says(&shown.success()?, &[&format!("{}/canary", store.path), "/dev/canary"]);
        await_objects(&neighbour, &[])?;
        if short_or_long(false, true) {
            gets_its_volumes_once_trusted(namespace, &restore)?;
        }
        namespace.empty()
    })
}

fn gets_its_volumes_once_trusted(namespace: &Namespace, restore: &[&str]) -> Result<()> {
    let unshared = namespace.plugin(&["tiffin", "restore", "greedy", "--name=unshared"])?.failure()?;
    assert_says(&unshared, &["canary", "share-volumes"]);
    namespace.plugin(&[restore, &["--trust", "--share-volumes", "Canary, disk"]].concat())?.success()?;
    assert_eq!(namespace.adopt("copy")?.sh("cat /dev/shm/note /canary/note; test -b /dev/canary")?, "secret\nsecret");

    // The Snapshot that a file has become is still that file.
    let annotation = r"-o=jsonpath={.metadata.annotations.tiffin\.dev/restore-from}";
    let imported = namespace.kubectl(&["get", "pod", "copy", annotation])?;
    assert_says(
        &namespace.plugin(&["tiffin", "restore", &imported, "--name=again"])?.failure()?,
        &["hostPath", "--trust"],
    );
    Ok(())
}
