//! The pod's cgroup on the host, and the leaf in it that holds the monitor.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tiffin_vm::Cgroup;
use tokio::time::sleep;

const ROOT: &str = "/sys/fs/cgroup";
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

/// The leaf's parent, if that is this pod's alone.
pub fn of_pod<'a>(leaf: &'a Path, pod_uid: &str) -> Option<&'a Path> {
    let name = leaf.parent()?.file_name()?.to_string_lossy().replace('_', "-");
    leaf.parent().filter(|_| name.contains(&format!("pod{pod_uid}")))
}

/// Fails for `max`, too.
pub fn read_number(cgroup: &Path, name: &str) -> Result<u64> {
    let file = cgroup.join(name);
    Ok(fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?.trim().parse()?)
}

/// The name of the leaf's parent, if systemd manages that.
pub fn slice(leaf: &Path) -> Option<&str> {
    leaf.parent()?.file_name()?.to_str().filter(|name| name.ends_with(".slice"))
}

/// Kills whatever is left in the leaf, and removes it.
pub async fn remove(leaf: &Path) -> Result<()> {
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
}
