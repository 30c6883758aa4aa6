//! A file can come from anyone, and its pod is created with the user's rights. So it gets only what is listed here.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use tiffin_api::Key;

/// Any value of these leaves a pod no more rights than it has without them.
const HARMLESS_ANNOTATIONS: [&str; 2] = ["tiffin.dev/forkable", "kubectl.kubernetes.io/default-container"];

/// The paths of the fields that ask for more.
pub fn refused(pod: &Pod) -> Vec<String> {
    let mut paths = Vec::new();
    check(&json!(pod.spec), &allowed_spec(), "spec", &mut paths);
    if pod.annotations().get(Key::Capabilities.as_str()).is_some_and(|list| !list.trim().is_empty()) {
        paths.push(format!("metadata.annotations[{}]", Key::Capabilities));
    }
    paths
}

/// Removes what most pods have, and few need, but which can carry rights. Gives the names of those parts.
pub fn confine(pod: &mut Pod) -> Vec<String> {
    let mut removed = Vec::from_iter(std::mem::take(pod.labels_mut()).into_keys().map(|key| format!("label {key}")));
    // An empty list of capabilities overrides the namespace's.
    let is_kept = |key: &str, value: &str| {
        HARMLESS_ANNOTATIONS.contains(&key) || key == Key::Capabilities.as_str() && value.trim().is_empty()
    };
    let annotations = pod.annotations_mut().extract_if(.., |key, value| !is_kept(key, value));
    removed.extend(annotations.map(|(key, _)| format!("annotation {key}")));
    let spec = pod.spec.get_or_insert_default();
    removed.extend(spec.tolerations.take().map(|_| "tolerations".into()));
    removed.extend(spec.image_pull_secrets.take().map(|_| "imagePullSecrets".into()));
    if spec.automount_service_account_token.replace(false) != Some(false) {
        removed.push("the service account's token".into());
    }
    removed
}

/// In `allowed`, `true` stands for any value, a list for one of its values, and an object for its fields alone.
fn check(value: &Value, allowed: &Value, path: &str, refused: &mut Vec<String>) {
    match (value, allowed) {
        (_, Value::Bool(true)) => {}
        (_, Value::Array(choices)) if choices.contains(value) => {}
        (Value::Array(items), Value::Object(_)) => {
            for (index, item) in items.iter().enumerate() {
                let name = item["name"].as_str().map_or(index.to_string(), String::from);
                check(item, allowed, &format!("{path}[{name}]"), refused);
            }
        }
        (Value::Object(fields), Value::Object(_)) => {
            for (name, field) in fields {
                check(field, &allowed[name], &format!("{path}.{name}"), refused);
            }
        }
        _ => refused.push(path.into()),
    }
}

/// Any value for the `free` fields, beside those that are `limited`.
fn fields(free: &str, mut limited: Value) -> Value {
    for name in free.split_whitespace() {
        limited[name] = true.into();
    }
    limited
}

fn only(free: &str) -> Value {
    fields(free, json!({}))
}

fn allowed_spec() -> Value {
    let amounts = only("cpu memory ephemeral-storage");
    let resources = json!({"limits": amounts, "requests": amounts});
    let security = fields(
        "runAsUser runAsGroup runAsNonRoot fsGroup fsGroupChangePolicy supplementalGroups supplementalGroupsPolicy
        readOnlyRootFilesystem allowPrivilegeEscalation",
        json!({
            "privileged": [false],
            "procMount": ["Default"],
            "capabilities": only("drop"),
            "seccompProfile": {"type": ["RuntimeDefault", "Unconfined"]},
            "appArmorProfile": {"type": ["RuntimeDefault"]},
        }),
    );
    // With a `host`, the kubelet would call on any address that the node reaches.
    let action = json!({"httpGet": only("path port scheme httpHeaders"), "tcpSocket": only("port")});
    let action = fields("exec grpc sleep", action);
    let probe = fields(
        "initialDelaySeconds periodSeconds timeoutSeconds successThreshold failureThreshold terminationGracePeriodSeconds",
        action.clone(),
    );
    let container = fields(
        "name image imagePullPolicy command args workingDir stdin stdinOnce tty restartPolicy resizePolicy
        terminationMessagePath terminationMessagePolicy",
        json!({
            "env": fields("name value", json!({"valueFrom": only("fieldRef resourceFieldRef")})),
            "ports": only("name containerPort protocol"),
            "volumeMounts": fields(
                "name mountPath readOnly recursiveReadOnly subPath subPathExpr",
                json!({"mountPropagation": ["None"]}),
            ),
            "resources": resources,
            "securityContext": security,
            "livenessProbe": probe,
            "readinessProbe": probe,
            "startupProbe": probe,
            "lifecycle": {"postStart": action, "preStop": action, "stopSignal": true},
        }),
    );
    fields(
        // `confine` removes the first two.
        "tolerations imagePullSecrets restartPolicy terminationGracePeriodSeconds activeDeadlineSeconds
        shareProcessNamespace enableServiceLinks dnsPolicy dnsConfig hostAliases os",
        json!({
            "containers": container,
            "initContainers": container,
            "volumes": only("name emptyDir downwardAPI"),
            "resources": resources,
            "securityContext": security,
            "runtimeClassName": ["tiffin"],
            "schedulerName": ["default-scheduler"],
            "serviceAccount": ["default"],
            "serviceAccountName": ["default"],
            "automountServiceAccountToken": [false],
            "hostNetwork": [false],
            "hostPID": [false],
            "hostIPC": [false],
            "hostUsers": [true],
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::from_template;
    use crate::pod::tests::ordinary;

    fn refused_with(place: &str, field: &str, value: Value) -> Vec<String> {
        let mut template = ordinary();
        template["spec"]["initContainers"] = json!([{"name": "first"}]);
        template.pointer_mut(place).unwrap()[field] = value;
        refused(&from_template(template).unwrap())
    }

    #[test]
    fn an_ordinary_pod_passes_without_its_labels_and_token() {
        let mut pod = from_template(ordinary()).unwrap();
        assert!(refused(&pod).is_empty());
        assert_eq!(confine(&mut pod), ["label run", "annotation note", "the service account's token"]);
        assert!(pod.labels().is_empty() && pod.annotations().is_empty());
        assert_eq!(pod.spec.unwrap().automount_service_account_token, Some(false));
    }

    #[test]
    fn e9_each_right_of_a_pod_is_refused_by_name() {
        for kind in ["hostPath", "persistentVolumeClaim", "secret", "configMap", "projected", "csi", "nfs", "ephemeral"]
        {
            let volumes = json!([{"name": "v", "emptyDir": {}, kind: {}}]);
            assert_eq!(refused_with("/spec", "volumes", volumes), [format!("spec.volumes[v].{kind}")]);
        }
        let disguised = json!([{"name": "kube-api-access-abcde", "hostPath": {"path": "/"}}]);
        assert_eq!(refused_with("/spec", "volumes", disguised), ["spec.volumes[kube-api-access-abcde].hostPath"]);
        for (field, value) in [
            ("serviceAccountName", json!("admin")),
            ("serviceAccount", json!("admin")),
            ("automountServiceAccountToken", json!(true)),
            ("hostNetwork", json!(true)),
            ("priorityClassName", json!("system-node-critical")),
            ("runtimeClassName", json!("tiffin-other")),
            ("resourceClaims", json!([{"name": "gpu"}])),
        ] {
            assert_eq!(refused_with("/spec", field, value), [format!("spec.{field}")]);
        }
        let granted = refused_with("/metadata/annotations", "tiffin.dev/capabilities", json!("unrestricted"));
        assert_eq!(granted, ["metadata.annotations[tiffin.dev/capabilities]"]);
    }

    #[test]
    fn e9_each_right_of_a_container_is_refused_by_name() {
        for (field, value, rest) in [
            ("env", json!([{"name": "A", "valueFrom": {"secretKeyRef": {"key": "k"}}}]), "[A].valueFrom.secretKeyRef"),
            ("envFrom", json!([{"configMapRef": {"name": "c"}}]), ""),
            ("ports", json!([{"containerPort": 1, "hostPort": 1}]), "[0].hostPort"),
            ("volumeDevices", json!([{"name": "v", "devicePath": "/dev/v"}]), ""),
            ("resources", json!({"limits": {"cpu": "1", "example.com/gpu": "1"}}), ".limits.example.com/gpu"),
            ("securityContext", json!({"privileged": true}), ".privileged"),
            ("securityContext", json!({"capabilities": {"add": ["NET_RAW"], "drop": ["ALL"]}}), ".capabilities.add"),
            ("livenessProbe", json!({"httpGet": {"host": "example.com", "port": 1}}), ".httpGet.host"),
            (
                "lifecycle",
                json!({"preStop": {"tcpSocket": {"host": "example.com", "port": 1}}}),
                ".preStop.tcpSocket.host",
            ),
        ] {
            for (list, name) in [("containers", "main"), ("initContainers", "first")] {
                let refused = refused_with(&format!("/spec/{list}/0"), field, value.clone());
                assert_eq!(refused, [format!("spec.{list}[{name}].{field}{rest}")]);
            }
        }
    }
}
