//! The fields of a pod's spec that cannot be honoured. Each is refused by its path, and none is ignored.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, PodSecurityContext, PodSpec, ResourceRequirements, SELinuxOptions,
};

const OWN_KERNEL: &str = "the pod has a kernel of its own";
const NO_HUGE_PAGES: &str = "the pod's kernel has no pool of huge pages";

pub fn check(spec: &PodSpec) -> Result<()> {
    refuse(spec.host_network == Some(true), "spec.hostNetwork", OWN_KERNEL)?;
    refuse(spec.host_pid == Some(true), "spec.hostPID", OWN_KERNEL)?;
    refuse(spec.host_ipc == Some(true), "spec.hostIPC", OWN_KERNEL)?;
    check_users(spec)?;
    refuse(any(&spec.resource_claims, |_| true), "spec.resourceClaims", "the node's devices do not reach a VM")?;
    check_resources("spec", &spec.resources)?;
    if let Some(context) = &spec.security_context {
        check_security_modules("spec", &context.se_linux_options, &context.app_armor_profile)?;
    }
    for volume in spec.volumes.iter().flatten() {
        let field = |name| format!("spec.volumes[{}].{name}", volume.name);
        let medium = volume.empty_dir.as_ref().and_then(|it| it.medium.as_deref()).unwrap_or_default();
        refuse(medium.starts_with("HugePages"), &field("emptyDir.medium: HugePages"), NO_HUGE_PAGES)?;
        let kind = volume.host_path.as_ref().and_then(|it| it.type_.as_deref());
        refuse(kind == Some("Socket"), &field("hostPath.type: Socket"), OWN_KERNEL)?;
    }
    containers(spec).try_for_each(|(path, container)| check_container(&path, container))
}

/// What no shim asks about: the kubelet itself refuses user namespaces, without naming the field, and ephemeral
/// containers come to a running pod.
pub fn unasked(spec: &PodSpec) -> Vec<String> {
    let ephemeral = spec.ephemeral_containers.iter().flatten().filter_map(|container| {
        let (path, context) =
            (format!("spec.ephemeralContainers[{}]", container.name), container.security_context.as_ref()?);
        Some(check_security_modules(&path, &context.se_linux_options, &context.app_armor_profile))
    });
    ephemeral.chain([check_users(spec)]).filter_map(|checked| Some(checked.err()?.to_string())).collect()
}

fn check_users(spec: &PodSpec) -> Result<()> {
    refuse(spec.host_users == Some(false), "spec.hostUsers: false", "the pod's users are never the node's")
}

/// A clone's processes already run, so it cannot ask for other conditions than they were started in.
pub fn check_clone(source: &PodSpec, clone: &PodSpec) -> Result<()> {
    let same = |is_same: bool, path: &str, field: &str| {
        ensure!(is_same, "{path}.{field} differs from the source's, which its running processes would keep");
        Ok(())
    };
    let context = |spec: &PodSpec| PodSecurityContext { sysctls: None, ..or_default(&spec.security_context) };
    same(context(source) == context(clone), "spec", "securityContext")?;
    same(alike(&source.share_process_namespace, &clone.share_process_namespace), "spec", "shareProcessNamespace")?;
    for (path, new) in containers(clone) {
        let Some((_, old)) = containers(source).find(|(_, old)| old.name == new.name) else { continue };
        same(alike(&old.security_context, &new.security_context), &path, "securityContext")?;
        same(alike(&old.working_dir, &new.working_dir), &path, "workingDir")?;
        same(alike(&old.tty, &new.tty), &path, "tty")?;
        same(old.stdin == Some(true) || new.stdin != Some(true), &path, "stdin")?;
    }
    Ok(())
}

/// With their paths.
fn containers(spec: &PodSpec) -> impl Iterator<Item = (String, &Container)> {
    let init = spec.init_containers.iter().flatten().map(|container| ("initContainers", container));
    let all = init.chain(spec.containers.iter().map(|container| ("containers", container)));
    all.map(|(list, container)| (format!("spec.{list}[{}]", container.name), container))
}

fn check_container(path: &str, container: &Container) -> Result<()> {
    check_resources(path, &container.resources)?;
    if let Some(context) = &container.security_context {
        check_security_modules(path, &context.se_linux_options, &context.app_armor_profile)?;
    }
    let is_shared = any(&container.volume_mounts, |it| it.mount_propagation.as_deref() == Some("Bidirectional"));
    refuse(is_shared, &format!("{path}.volumeMounts.mountPropagation: Bidirectional"), OWN_KERNEL)?;
    let is_sctp = any(&container.ports, |port| port.protocol.as_deref() == Some("SCTP"));
    refuse(is_sctp, &format!("{path}.ports.protocol: SCTP"), "the pod's kernel has no SCTP")?;
    // The one source of a value that is newer than these types.
    let is_from_file = any(&container.env, |variable| variable.value_from == Some(Default::default()));
    refuse(is_from_file, &format!("{path}.env.valueFrom.fileKeyRef"), "the kubelet cannot read the pod's emptyDir")
}

fn check_resources(path: &str, resources: &Option<ResourceRequirements>) -> Result<()> {
    let mut limits = resources.iter().flat_map(|resources| &resources.limits).flatten();
    match limits.find(|(name, amount)| name.starts_with("hugepages-") && amount.0 != "0") {
        Some((name, _)) => refuse(true, &format!("{path}.resources.limits.{name}"), NO_HUGE_PAGES),
        None => Ok(()),
    }
}

/// The VM stands in for the runtime's default AppArmor profile, which guards the node.
fn check_security_modules(
    path: &str,
    selinux: &Option<SELinuxOptions>,
    apparmor: &Option<AppArmorProfile>,
) -> Result<()> {
    let field = |name| format!("{path}.securityContext.{name}");
    refuse(!alike(selinux, &None), &field("seLinuxOptions"), "the pod's kernel has no SELinux")?;
    let is_the_nodes = apparmor.as_ref().is_some_and(|profile| profile.type_ == "Localhost");
    refuse(is_the_nodes, &field("appArmorProfile.type: Localhost"), "the pod's kernel has no AppArmor")
}

fn refuse(is_asked_for: bool, field: &str, reason: &str) -> Result<()> {
    if is_asked_for {
        bail!("tiffin does not support {field}, since {reason}");
    }
    Ok(())
}

fn any<T>(list: &Option<Vec<T>>, test: impl Fn(&T) -> bool) -> bool {
    list.iter().flatten().any(test)
}

/// An empty field means the same as a missing one.
fn alike<T: Clone + Default + PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
    or_default(one) == or_default(other)
}

fn or_default<T: Clone + Default>(field: &Option<T>) -> T {
    field.clone().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(mut fields: Value) -> PodSpec {
        fields["containers"] = json!([{"name": "main"}]);
        serde_json::from_value(fields).unwrap()
    }

    fn init(mut fields: Value) -> PodSpec {
        fields["name"] = "first".into();
        pod(json!({"initContainers": [fields]}))
    }

    #[test]
    fn an_ephemeral_containers_fields_are_named_too() {
        let debugger = serde_json::json!({"name": "debug", "securityContext": {"seLinuxOptions": {"level": "s0"}}});
        let spec = serde_json::json!({"containers": [], "hostUsers": false, "ephemeralContainers": [debugger]});
        let messages = unasked(&serde_json::from_value(spec).unwrap());
        assert!(messages[0].contains("spec.ephemeralContainers[debug].securityContext.seLinuxOptions"));
        assert!(messages[1].contains("spec.hostUsers: false"));
    }

    #[test]
    fn each_refusal_names_its_field() {
        let selinux = json!({"securityContext": {"seLinuxOptions": {"level": "s0"}}});
        let apparmor = json!({"securityContext": {"appArmorProfile": {"type": "Localhost"}}});
        let pages = json!({"resources": {"limits": {"hugepages-2Mi": "2Mi"}}});
        let shared = json!({"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"});
        for (spec, field) in [
            (pod(json!({"hostNetwork": true})), "spec.hostNetwork"),
            (pod(json!({"hostPID": true})), "spec.hostPID"),
            (pod(json!({"hostIPC": true})), "spec.hostIPC"),
            (pod(json!({"hostUsers": false})), "spec.hostUsers"),
            (pod(json!({"resourceClaims": [{"name": "gpu"}]})), "spec.resourceClaims"),
            (pod(json!({"volumes": [{"name": "v", "emptyDir": {"medium": "HugePages-1Gi"}}]})), "[v].emptyDir.medium"),
            (pod(json!({"volumes": [{"name": "v", "hostPath": {"path": "/s", "type": "Socket"}}]})), "hostPath.type"),
            (pod(selinux.clone()), "spec.securityContext.seLinuxOptions"),
            (init(selinux), "spec.initContainers[first].securityContext.seLinuxOptions"),
            (pod(apparmor.clone()), "spec.securityContext.appArmorProfile"),
            (init(apparmor), "[first].securityContext.appArmorProfile"),
            (pod(pages.clone()), "spec.resources.limits.hugepages-2Mi"),
            (init(pages), "[first].resources.limits.hugepages-2Mi"),
            (init(json!({"volumeMounts": [shared]})), "mountPropagation: Bidirectional"),
            (init(json!({"ports": [{"containerPort": 1, "protocol": "SCTP"}]})), "ports.protocol: SCTP"),
            (init(json!({"env": [{"name": "A", "valueFrom": {"fileKeyRef": {"key": "A"}}}]})), "fileKeyRef"),
        ] {
            let error = check(&spec).expect_err(field).to_string();
            assert!(error.contains(field), "{error}");
        }
    }

    #[test]
    fn fields_that_ask_for_nothing_pass() {
        let context = json!({"seLinuxOptions": {}, "appArmorProfile": {"type": "RuntimeDefault"}});
        check(&pod(json!({"hostNetwork": false, "hostUsers": true, "resourceClaims": [], "securityContext": context})))
            .unwrap();
        let variable = json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}});
        check(&init(json!({"resources": {"limits": {"hugepages-2Mi": "0"}}, "env": [variable]}))).unwrap();
    }

    #[test]
    fn a_clone_cannot_ask_for_other_conditions() {
        let source = init(json!({}));
        check_clone(&source, &init(json!({"securityContext": {}, "tty": false, "workingDir": ""}))).unwrap();
        check_clone(&source, &pod(json!({"securityContext": {"sysctls": [{"name": "a", "value": "1"}]}}))).unwrap();
        check_clone(&init(json!({"stdin": true})), &source).unwrap();
        for (clone, field) in [
            (pod(json!({"securityContext": {"runAsUser": 1}})), "spec.securityContext"),
            (pod(json!({"shareProcessNamespace": true})), "spec.shareProcessNamespace"),
            (init(json!({"securityContext": {"readOnlyRootFilesystem": true}})), "[first].securityContext"),
            (init(json!({"workingDir": "/tmp"})), "[first].workingDir"),
            (init(json!({"tty": true})), "[first].tty"),
            (init(json!({"stdin": true})), "[first].stdin"),
        ] {
            let error = check_clone(&source, &clone).expect_err(field).to_string();
            assert!(error.contains(field), "{error}");
        }
    }
}
