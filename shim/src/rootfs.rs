//! Finds a container's image layers in the mount that the overlayfs snapshotter describes. Nothing is mounted.

use std::path::PathBuf;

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
        [mount] if mount.type_ == "bind" => Ok(vec![mount.source.clone().into()]),
        mounts => {
            let kinds: Vec<_> = mounts.iter().map(|mount| &mount.type_).collect();
            Err(unsupported(format!("a root file system of {kinds:?}; use containerd's overlayfs snapshotter")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(kind: &str, options: &[&str]) -> [Mount; 1] {
        let options = options.iter().map(|&option| option.into()).collect();
        [Mount { type_: kind.into(), source: "/s/1/fs".into(), options, ..Default::default() }]
    }

    #[test]
    fn layers_come_from_overlay_and_bind_mounts_only() {
        let overlay = mount("overlay", &["index=off", "upperdir=/s/3/fs", "lowerdir=/s/2/fs:/s/1/fs"]);
        assert_eq!(layer_directories(&overlay).unwrap(), ["/s/2/fs", "/s/1/fs"].map(PathBuf::from));
        assert_eq!(layer_directories(&mount("bind", &["ro"])).unwrap(), [PathBuf::from("/s/1/fs")]);
        assert!(layer_directories(&mount("erofs", &[])).unwrap_err().to_string().contains("erofs"));
    }
}
