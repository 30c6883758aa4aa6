//! The device nodes that a container finds in its `/dev`.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libcontainer::rootfs::utils::{default_devices, to_sflag};
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tiffin_proto::guest::oci::{LinuxDevice, Spec};

use super::is_privileged;

const LOOP_MAJOR: u64 = 7;
/// Their nodes are there before the devices, which `/dev/loop-control` makes on demand.
const LOOP_DEVICES: u64 = 8;

pub struct Node {
    path: PathBuf,
    kind: SFlag,
    mode: u32,
    number: u64,
    owner: (Option<u32>, Option<u32>),
}

impl Node {
    /// Of two with one path, the first counts. The caller still has to see the guest's own `/dev`.
    pub fn all(spec: &Spec) -> Result<Vec<Self>> {
        let named = spec.linux().iter().flat_map(|linux| linux.devices()).flatten();
        let mut nodes: Vec<_> = named.chain(&default_devices()).map(Self::named).collect();
        if is_privileged(spec) {
            Self::find(Path::new("/dev"), &mut nodes).context("cannot list the guest's devices")?;
            nodes.extend((0..LOOP_DEVICES).map(|minor| {
                let (path, number) = (format!("/dev/loop{minor}").into(), makedev(LOOP_MAJOR, minor));
                Self { path, kind: SFlag::S_IFBLK, mode: 0o660, number, owner: (None, None) }
            }));
        }
        Ok(nodes)
    }

    /// The caller's umask applies.
    pub fn make(&self) -> Result<()> {
        let make = || {
            self.path.parent().filter(|&parent| parent != "/dev").map(make_directory).transpose()?;
            match (mknod(&self.path, self.kind, Mode::from_bits_truncate(self.mode), self.number), self.owner) {
                (Err(Errno::EEXIST), _) | (Ok(()), (None, None)) => Ok(()),
                (Ok(()), (uid, gid)) => lchown(&self.path, uid, gid),
                (Err(error), _) => Err(error.into()),
            }
        };
        make().with_context(|| format!("cannot make the device {}", self.path.display()))
    }

    fn named(device: &LinuxDevice) -> Self {
        Self {
            path: device.path().clone(),
            kind: to_sflag(device.typ()),
            mode: device.file_mode().unwrap_or(0o666),
            number: makedev(device.major() as u64, device.minor() as u64),
            owner: (device.uid(), device.gid()),
        }
    }

    fn find(directory: &Path, nodes: &mut Vec<Self>) -> Result<()> {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let (path, metadata) = (entry.path(), entry.metadata()?);
            let is_device = metadata.file_type().is_char_device() || metadata.file_type().is_block_device();
            if metadata.is_dir() {
                Self::find(&path, nodes)?;
            } else if is_device && !["console", "ptmx"].iter().any(|own| entry.file_name() == *own) {
                // As udev has it on a node.
                let mode = if path.ends_with("fuse") || path.ends_with("net/tun") { 0o666 } else { metadata.mode() };
                let kind = SFlag::from_bits_truncate(metadata.mode()) & SFlag::S_IFMT;
                nodes.push(Self { path, kind, mode, number: metadata.rdev(), owner: (None, None) });
            }
        }
        Ok(())
    }
}

fn make_directory(path: &Path) -> std::io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)
}
