//! Finds a container's image layers in the mount that the overlayfs snapshotter describes. Nothing is mounted.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use containerd_shim::protos::api::Mount;

use crate::error::unsupported;

/// The layers' directories, top first.
pub fn layer_directories(rootfs: &[Mount]) -> Result<Vec<PathBuf>> {
    match rootfs {
        [mount] if mount.type_ == "overlay" => {
            let lower = mount.options.iter().find_map(|option| option.strip_prefix("lowerdir="));
            Ok(lower.context("the root file system has no layers")?.split(':').map(PathBuf::from).collect())
        }
        mounts => {
            let kinds: Vec<_> = mounts.iter().map(|mount| &mount.type_).collect();
            Err(unsupported(format!("a root file system of {kinds:?}; use containerd's overlayfs snapshotter")))
        }
    }
}

/// Where containerd measures what the container has written.
pub fn writable_directory(rootfs: &[Mount]) -> Result<&Path> {
    let upper = rootfs.iter().flat_map(|mount| &mount.options).find_map(|option| option.strip_prefix("upperdir="));
    upper.map(Path::new).context("the root file system has no writable layer")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(kind: &str, options: &[&str]) -> [Mount; 1] {
        let options = options.iter().map(|&option| option.into()).collect();
        [Mount { type_: kind.into(), source: "/s/1/fs".into(), options, ..Default::default() }]
    }

    #[test]
    fn layers_come_from_an_overlay_mount_only() {
        let overlay = mount("overlay", &["index=off", "upperdir=/s/3/fs", "lowerdir=/s/2/fs:/s/1/fs"]);
        assert_eq!(layer_directories(&overlay).unwrap(), ["/s/2/fs", "/s/1/fs"].map(PathBuf::from));
        assert_eq!(writable_directory(&overlay).unwrap(), Path::new("/s/3/fs"));
        assert!(layer_directories(&mount("erofs", &[])).unwrap_err().to_string().contains("erofs"));
    }
}
