//! The volumes that live in the guest: emptyDir, and copies of what the kubelet writes.

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{Namespace, Pod, check_each, eventually, scenario, shell};

use super::{as_user, spec};
use crate::subject::Subject;

#[test]
fn p8_v4_a_pods_own_volumes_are_as_the_kubelet_makes_and_updates_them() -> Result<()> {
    scenario("own-volumes", |namespace| {
        publish(namespace, json!({"a": "old", "b": "doomed"}), "first")?;
        let field = |path, field| json!({"path": path, "fieldRef": {"fieldPath": field}});
        let token = json!({"serviceAccountToken": {"path": "token", "audience": "volumes"}});
        let nested = json!({"configMap": {"name": "settings", "items": [{"key": "a", "path": "in/here"}]}});
        let volumes = json!([
            {"name": "disk", "emptyDir": {}},
            {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}},
            {"name": "settings", "configMap": {"name": "settings"}},
            {"name": "secret", "secret": {"secretName": "secret", "defaultMode": 0o400}},
            {"name": "projected", "projected": {"sources": [token, nested]}},
            {"name": "about", "downwardAPI": {"items": [field("name", "metadata.name"), field("labels", "metadata.labels")]}},
        ]);
        let whole = ["disk", "memory", "settings", "secret", "projected", "about"];
        let mut mounts = Vec::from(whole.map(|name| json!({"name": name, "mountPath": format!("/{name}")})));
        mounts.extend([
            json!({"name": "disk", "mountPath": "/view", "readOnly": true}),
            json!({"name": "disk", "mountPath": "/part", "subPath": "made/for/it"}),
            json!({"name": "disk", "mountPath": "/seed", "subPath": "seed"}),
            json!({"name": "settings", "mountPath": "/etc/setting", "subPath": "a"}),
        ]);
        let seed = shell("seed", "echo seeded | tee /disk/seed >/memory/seed", json!({"volumeMounts": mounts[..2]}));
        let spec = as_user(spec("pod", volumes, mounts.into())).with("initContainers", json!([seed]));
        let pods = namespace.start_each_way(spec)?;
        check_each(&pods, has_empty_directories)?;
        check_each(&pods, has_the_kubelets_files)?;

        publish(namespace, json!({"a": "new"}), "second")?;
        // A change to a pod also has the kubelet refresh its volumes at once.
        namespace.kubectl(&["label", "pods", "--all", "round=2"])?;
        check_each(&pods, follows_the_update)
    })
}

fn publish(namespace: &Namespace, settings: serde_json::Value, password: &str) -> Result<()> {
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": settings});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "secret"}, "stringData": {"password": password}});
    namespace.apply(json!({"apiVersion": "v1", "kind": "List", "items": [settings, secret]}))
}

fn has_empty_directories(pod: &Pod) -> Result<()> {
    assert_eq!(pod.py("{read(path) for path in ['/disk/seed', '/memory/seed', '/view/seed', '/seed']}")?, "{'seeded'}");
    assert_eq!(pod.py("access('/disk'), access('/memory')")?, "('0:2000 2777', '0:2000 3777')");
    pod.py("write('/part/note', socket.gethostname(), 'x')")?;
    assert_eq!(pod.py("read('/view/made/for/it/note')")?, pod.name());
    assert_eq!(pod.py("access('/part/note')")?, "1000:2000 644");
    assert_eq!(pod.py("outcome(write, '/view/seed', '')")?, "EROFS");
    assert_eq!(pod.py("{write_by_mapping(f'/{place}/map') for place in ['tmp', 'disk', 'memory']}")?, "{(1024, 0)}");
    assert_eq!(
        pod.py("outcome(write, '/memory/large', '.' * 5_000_000), os.remove('/memory/large')")?,
        "('ENOSPC', None)"
    );
    Ok(())
}

fn has_the_kubelets_files(pod: &Pod) -> Result<()> {
    let files = "*map(read, ['/settings/a', '/settings/b', '/etc/setting', '/projected/in/here', '/secret/password']),";
    assert_eq!(pod.py(&format!("({files})"))?, "('old', 'doomed', 'old', 'old', 'first')");
    assert_eq!(pod.py("read('/about/name')")?, pod.name());
    assert_eq!(pod.py("access('/secret/password'), access('/projected/token')")?, "('0:2000 440', '1000:2000 640')");
    assert_eq!(pod.py("{outcome(write, path, '') for path in ['/settings/new', '/secret/new']}")?, "{'EROFS'}");
    let claims = pod.py("__import__('base64').urlsafe_b64decode(read('/projected/token').split('.')[1] + '==')")?;
    assert!(claims.contains(&pod.uid) && claims.contains(r#""aud":["volumes"]"#), "{claims}");
    pod.py("watcher = watch('/settings')").map(drop)
}

fn follows_the_update(pod: &Pod) -> Result<()> {
    eventually("the volumes to be updated", || {
        let files = pod.py(
            "[read(path) for path in ['/settings/a', '/projected/in/here', '/secret/password', '/about/labels']]",
        )?;
        ensure!(files == r#"['new', 'new', 'second', 'round="2"']"#, "they hold {files}");
        ensure!(pod.py("len(os.listdir('/settings'))")? == "3", "the old files are still there");
        Ok(())
    })?;
    assert_eq!(pod.py("[name for name in names_heard(watcher) if not name.startswith('..2')]")?, "['..data', 'b']");
    assert_eq!(pod.py("read('/etc/setting')")?, "old", "a subPath is never updated");
    Ok(())
}
