//! The pod's cgroup on the host, and the leaf in it that holds the monitor.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tiffin_vm::Cgroup;
use tokio::time::sleep;

use crate::directory::unless_missing;

const ROOT: &str = "/sys/fs/cgroup";
const SYSTEMD_UNITS: &str = "/run/systemd/system";
/// The monitor's own memory, beside the page tables that grow with the guest.
const MONITOR_BYTES: u64 = 64 << 20;
const RAM_PER_PAGE_TABLE_BYTE: u64 = 128;
/// With [`REMOVE_INTERVAL`], within the five seconds that containerd gives a dead shim's cleanup.
const REMOVE_ATTEMPTS: u32 = 400;
const REMOVE_INTERVAL: Duration = Duration::from_millis(10);

/// Where the monitor goes, given the cgroup that containerd meant for the pause container.
///
/// The name must not hold the whole sandbox id, or cAdvisor would take the leaf for that container.
pub fn leaf(cgroups_path: &str, short_id: &str) -> Result<PathBuf> {
    let parent = match cgroups_path.split_once(':') {
        Some((slice, _)) => slice_path(slice),
        None => Path::new(cgroups_path.trim_start_matches('/')).parent().unwrap_or(Path::new("")).into(),
    };
    let plain = parent.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(plain, "the cgroup path {cgroups_path:?} leads out of the cgroup tree");
    Ok(Path::new(ROOT).join(parent).join(format!("tiffin-{short_id}")))
}

/// systemd keeps `a-b.slice` at `a.slice/a-b.slice`.
fn slice_path(slice: &str) -> PathBuf {
    let name = slice.trim_end_matches(".slice");
    if name.is_empty() || name == "-" {
        return PathBuf::new();
    }
    let ends = name.match_indices('-').map(|(end, _)| end).chain([name.len()]);
    ends.map(|end| format!("{}.slice", &name[..end])).collect()
}

/// Makes the leaf, and keeps the cpuset controller enabled all the way down to it.
///
/// systemd takes that controller from a slice that holds none of its own units, and the kubelet kills a pod whose
/// cgroup lacks it. The kernel refuses to disable a controller that a child passes on.
pub fn create(leaf: &Path) -> Result<Cgroup> {
    let cgroup = Cgroup::create(leaf)?;
    if slice(leaf).is_some() && has_cpuset(&Path::new(ROOT).join("cgroup.controllers")) {
        // systemd may come in between.
        let pinned = pass_cpuset_on(leaf).or_else(|_| pass_cpuset_on(leaf));
        pinned.with_context(|| format!("cannot enable the cpuset controller in {}", leaf.display()))?;
    }
    Ok(cgroup)
}

fn pass_cpuset_on(cgroup: &Path) -> io::Result<()> {
    let control = cgroup.join("cgroup.subtree_control");
    if cgroup.starts_with(ROOT) && !has_cpuset(&control) {
        cgroup.parent().map_or(Ok(()), pass_cpuset_on)?;
        fs::write(control, "+cpuset")?;
    }
    Ok(())
}

fn has_cpuset(list: &Path) -> bool {
    fs::read_to_string(list).is_ok_and(|controllers| controllers.contains("cpuset"))
}

/// The name of the leaf's parent, if systemd manages that.
fn slice(leaf: &Path) -> Option<&str> {
    leaf.parent()?.file_name()?.to_str().filter(|name| name.ends_with(".slice"))
}

/// Where systemd finds the raised limit of a pod's slice. Without it, each `daemon-reload` would put the old one back.
fn drop_in(leaf: &Path) -> Option<PathBuf> {
    Some(Path::new(SYSTEMD_UNITS).join(format!("{}.d", slice(leaf)?)).join(leaf.file_name()?).with_extension("conf"))
}

/// Kills whatever is left in the leaf, and removes it.
pub async fn remove(leaf: &Path) -> Result<()> {
    if let Some(drop_in) = drop_in(leaf) {
        unless_missing(fs::remove_file(&drop_in))?;
        // Another sandbox of the pod may have a file there.
        let _ = drop_in.parent().map(fs::remove_dir);
    }
    for _ in 0..REMOVE_ATTEMPTS {
        match fs::remove_dir(leaf) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => drop(fs::write(leaf.join("cgroup.kill"), "1")),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            done => {
                return done.with_context(|| format!("cannot remove the cgroup {}", leaf.display()));
            }
        }
        sleep(REMOVE_INTERVAL).await;
    }
    anyhow::bail!("the processes in the cgroup {} do not end", leaf.display())
}

/// The host's limit on a pod. The size of the guest's RAM enforces the pod's own limit, so this one only has to
/// leave room for all of it.
pub struct MemoryLimit {
    cgroup: PathBuf,
    drop_in: Option<PathBuf>,
    base: u64,
}

impl MemoryLimit {
    /// Makes room for a VM. Gives nothing if the leaf's parent has no limit, or is not the pod's alone.
    pub fn fit(leaf: &Path, pod_uid: &str, ram: u64) -> Result<Option<Self>> {
        let cgroup = leaf.parent().unwrap_or(leaf);
        let name = cgroup.file_name().unwrap_or_default().to_string_lossy().replace('_', "-");
        let Some(limit) = read(cgroup, "memory.max").ok().filter(|_| name.contains(&format!("pod{pod_uid}"))) else {
            return Ok(None);
        };
        let base = limit.max(ram + MONITOR_BYTES + ram / RAM_PER_PAGE_TABLE_BYTE);
        let limit = Self { cgroup: cgroup.into(), drop_in: drop_in(leaf), base };
        limit.set(base)?;
        Ok(Some(limit))
    }

    /// Clones may pin all that the pod is charged for now, while it writes a new copy of every page.
    pub fn allow_for_freeze(&self) -> Result<()> {
        self.set(self.base + read(&self.cgroup, "memory.current")?)
    }

    fn set(&self, bytes: u64) -> Result<()> {
        if let Some(drop_in) = &self.drop_in {
            let directory = drop_in.parent().map_or(Ok(()), fs::create_dir_all);
            let written = directory.and_then(|()| fs::write(drop_in, format!("[Slice]\nMemoryMax={bytes}\n")));
            written.with_context(|| format!("cannot write {}", drop_in.display()))?;
        }
        let file = self.cgroup.join("memory.max");
        fs::write(&file, bytes.to_string()).with_context(|| format!("cannot raise {}", file.display()))
    }
}

fn read(cgroup: &Path, name: &str) -> Result<u64> {
    let file = cgroup.join(name);
    Ok(fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?.trim().parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_leaf_is_a_sibling_of_the_pause_container() {
        for (path, parent) in [
            ("a-b-podc_d.slice:cri-containerd:id", "a.slice/a-b.slice/a-b-podc_d.slice"),
            ("-.slice:cri-containerd:id", ""),
            (":cri-containerd:id", ""),
            ("/kubepods/burstable/podc-d/id", "kubepods/burstable/podc-d"),
            ("/id", ""),
            ("", ""),
        ] {
            assert_eq!(leaf(path, "1f").unwrap(), Path::new(ROOT).join(parent).join("tiffin-1f"), "{path}");
        }
    }

    #[test]
    fn no_path_leads_out_of_the_tree() {
        assert!(leaf("/a/../../etc/id", "1f").is_err());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let path: String = (0..6).map(|_| rng.choice(["/", "..", "-", ":", "é", ".slice"]).unwrap()).collect();
            if let Ok(leaf) = leaf(&path, "1f") {
                assert!(leaf.starts_with(ROOT) && leaf.components().all(|part| part != Component::ParentDir), "{path}");
            }
        }
    }

    #[test]
    fn a_limit_grows_by_what_clones_may_pin() {
        let root = tempfile::tempdir().unwrap();
        let pod = root.path().join("kubepods-poda_b");
        let leaf = pod.join("tiffin-1f");
        fs::create_dir(&pod).unwrap();
        fs::write(pod.join("memory.max"), "max\n").unwrap();
        assert!(MemoryLimit::fit(&leaf, "a-b", 128 << 20).unwrap().is_none());

        fs::write(pod.join("memory.max"), "1000\n").unwrap();
        assert!(MemoryLimit::fit(&leaf, "other", 128 << 20).unwrap().is_none());
        let limit = MemoryLimit::fit(&leaf, "a-b", 128 << 20).unwrap().unwrap();
        assert_eq!(read(&pod, "memory.max").unwrap(), 193 << 20);

        fs::write(pod.join("memory.current"), "4096\n").unwrap();
        limit.allow_for_freeze().unwrap();
        assert_eq!(read(&pod, "memory.max").unwrap(), (193 << 20) + 4096);
    }
}
