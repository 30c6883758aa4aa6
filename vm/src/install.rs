//! Where tiffin's files are on a node.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Clone, Debug)]
pub struct Install {
    pub monitor: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

impl Install {
    pub fn at(root: impl AsRef<Path>) -> Self {
        let [monitor, kernel, initrd] =
            ["bin/tiffin-vmm", "guest/vmlinux", "guest/initrd"].map(|path| root.as_ref().join(path));
        Self { monitor, kernel, initrd }
    }

    /// The installation in whose `bin` this program lies.
    pub fn beside_current_exe() -> Result<Self> {
        let program = std::env::current_exe()?;
        Ok(Self::at(program.ancestors().nth(2).with_context(|| format!("{program:?} lies in no installation"))?))
    }
}
