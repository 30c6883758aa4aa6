//! Where tiffin's files are on a node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Clone, Debug)]
pub struct Install {
    pub monitor: PathBuf,
    pub file_server: PathBuf,
    pub pager: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

impl Install {
    pub fn at(root: impl AsRef<Path>) -> Self {
        let [monitor, file_server, pager, kernel, initrd] =
            ["bin/tiffin-vmm", "bin/tiffin-files", "bin/tiffin-pager", "guest/vmlinux", "guest/initrd"]
                .map(|path| root.as_ref().join(path));
        Self { monitor, file_server, pager, kernel, initrd }
    }

    /// The installation in whose `bin` this program lies.
    pub fn beside_current_exe() -> Result<Self> {
        let program = std::env::current_exe()?;
        Ok(Self::at(program.ancestors().nth(2).with_context(|| format!("{program:?} lies in no installation"))?))
    }
}
