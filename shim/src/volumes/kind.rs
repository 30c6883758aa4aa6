//! Tells what a bind mount is from its source, the only clue that the kubelet gives.

use std::path::{Path, PathBuf};

const MIRRORED_PLUGINS: [&str; 4] =
    ["kubernetes.io~configmap", "kubernetes.io~secret", "kubernetes.io~projected", "kubernetes.io~downward-api"];
const EMPTY_DIR_PLUGIN: &str = "kubernetes.io~empty-dir";
/// No volume can have this name.
const SHARED_MEMORY: &str = "dev.shm";

#[derive(Debug, PartialEq)]
pub enum Kind {
    /// A file or a subPath, which never changes.
    Fixed,
    /// A volume that the kubelet updates.
    Updated,
    TerminationLog,
    /// The whole of this emptyDir, or a subPath of it.
    Scratch {
        name: String,
        directory: PathBuf,
    },
    /// A `VOLUME` of the image.
    ImageVolume,
    /// A persistent volume, a hostPath, or anything else that lives on the node.
    Node,
}

/// Whose directories the sources may lie in.
pub struct Owner<'a> {
    pub pod_uid: &'a str,
    pub sandbox_id: &'a str,
    pub container_id: &'a str,
}

impl Owner<'_> {
    /// The same for a volume of a clone as for that of its source.
    pub fn anonymous(&self, source: &Path) -> String {
        let parts = source.iter().filter(|&part| part != self.pod_uid && part != self.sandbox_id);
        parts.collect::<PathBuf>().to_string_lossy().into()
    }
}

pub fn classify(source: &Path, owner: &Owner) -> Kind {
    if let Some((pod, rest)) = below(source, "pods", owner.pod_uid) {
        let volume = |plugin: &str, name: &str| pod.join("volumes").join(plugin).join(name);
        let scratch = |name: &str| Kind::Scratch { name: name.into(), directory: volume(EMPTY_DIR_PLUGIN, name) };
        let is_mirrored = |name| MIRRORED_PLUGINS.iter().any(|plugin| volume(plugin, name).exists());
        return match rest[..] {
            ["etc-hosts"] => Kind::Fixed,
            ["containers", _, _] => Kind::TerminationLog,
            ["volumes", EMPTY_DIR_PLUGIN, name] => scratch(name),
            ["volumes", plugin, _] if MIRRORED_PLUGINS.contains(&plugin) => Kind::Updated,
            ["volume-subpaths", name, _, _] if volume(EMPTY_DIR_PLUGIN, name).exists() => scratch(name),
            ["volume-subpaths", name, _, _] if is_mirrored(name) => Kind::Fixed,
            _ => Kind::Node,
        };
    }
    let in_sandbox = below(source, "sandboxes", owner.sandbox_id).map(|(_, rest)| rest);
    let in_container = below(source, "containers", owner.container_id).map(|(_, rest)| rest);
    match (in_sandbox.as_deref(), in_container.as_deref()) {
        (Some(["hostname" | "hosts" | "resolv.conf"]), _) => Kind::Fixed,
        (Some(["shm"]), _) => Kind::Scratch { name: SHARED_MEMORY.into(), directory: source.into() },
        (_, Some(["volumes", _])) => Kind::ImageVolume,
        _ => Kind::Node,
    }
}

/// Splits `…/<parent>/<name>/rest` into the directory `name` and the parts of the rest.
fn below<'a>(path: &'a Path, parent: &str, name: &str) -> Option<(&'a Path, Vec<&'a str>)> {
    let ending = Path::new(parent).join(name);
    let directory = path.ancestors().find(|ancestor| !name.is_empty() && ancestor.ends_with(&ending))?;
    let rest = path.strip_prefix(directory).ok()?.iter().map(|part| part.to_str().filter(|&part| part != ".."));
    Some((directory, rest.collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const OWNER: Owner = Owner { pod_uid: "u", sandbox_id: "s", container_id: "c" };

    #[test]
    fn a_source_tells_its_kind() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let empty_dir = "pods/u/volumes/kubernetes.io~empty-dir/work";
        fs::create_dir_all(at(empty_dir)).unwrap();
        fs::create_dir_all(at("pods/u/volumes/kubernetes.io~secret/keys")).unwrap();
        let work = || Kind::Scratch { name: "work".into(), directory: at(empty_dir) };
        for (path, kind) in [
            ("pods/u/etc-hosts", Kind::Fixed),
            ("pods/u/containers/main/1f", Kind::TerminationLog),
            ("pods/u/volumes/kubernetes.io~projected/token", Kind::Updated),
            (empty_dir, work()),
            ("pods/u/volume-subpaths/work/main/0", work()),
            ("pods/u/volume-subpaths/keys/main/1", Kind::Fixed),
            ("sandboxes/s/resolv.conf", Kind::Fixed),
            ("sandboxes/s/shm", Kind::Scratch { name: SHARED_MEMORY.into(), directory: at("sandboxes/s/shm") }),
            ("containers/c/volumes/1f", Kind::ImageVolume),
            ("etc", Kind::Node),
            ("pods/other/volumes/kubernetes.io~secret/keys", Kind::Node),
            ("pods/u/volumes/kubernetes.io~csi/data/mount", Kind::Node),
            ("pods/u/volume-subpaths/data/main/0", Kind::Node),
        ] {
            assert_eq!(classify(&at(path), &OWNER), kind, "{path}");
        }
    }

    #[test]
    fn a_volume_has_one_key_in_every_pod() {
        let clone = Owner { pod_uid: "v", ..OWNER };
        let key =
            |owner: &Owner, name| owner.anonymous(format!("/k/pods/{}/volumes/csi/{name}", owner.pod_uid).as_ref());
        assert_eq!(key(&OWNER, "data"), key(&clone, "data"));
        assert_ne!(key(&OWNER, "data"), key(&clone, "other"));
    }
}
