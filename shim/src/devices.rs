//! The devices in a container's spec, which containerd names by the node's numbers.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{major, makedev, minor};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType, Spec};

use crate::error::unsupported;
use crate::pod::Pod;

/// The guest's own kernel has these: `null` and its like, `tty`, `tun`, `fuse` and `loop-control`.
fn is_the_guests_own(major: i64, minor: i64) -> bool {
    matches!((major, minor), (1, 3 | 5 | 7 | 8 | 9 | 11) | (5, 0) | (10, 200 | 229 | 237))
}

/// The device that a hostPath volume stands for, if it is one.
pub fn mounted_at(path: &Path, source: &Metadata) -> Option<LinuxDevice> {
    let kind = match source.file_type() {
        kind if kind.is_block_device() => LinuxDeviceType::B,
        kind if kind.is_char_device() => LinuxDeviceType::C,
        _ => return None,
    };
    let mut device = LinuxDevice::default();
    device.set_path(path.into()).set_typ(kind).set_major(major(source.rdev()) as i64);
    device.set_minor(minor(source.rdev()) as i64).set_file_mode(Some(source.mode() & 0o777));
    device.set_uid(Some(source.uid())).set_gid(Some(source.gid()));
    Some(device)
}

/// Attaches the block devices, and gives them and their rules the guest's numbers.
/// `mounted` are those from hostPath volumes, each with whether it is writable. As under runc, they get no rule.
pub async fn attach(pod: &Pod, container: &str, spec: &mut Spec, mounted: Vec<(LinuxDevice, bool)>) -> Result<()> {
    let linux = spec.linux_mut().as_mut().context("the container is not for Linux")?;
    let own = linux.devices_mut().take().unwrap_or_default();
    let on_node = linux.resources().iter().flat_map(|resources| resources.devices().clone()).flatten();
    let on_node: Vec<_> = on_node.collect();
    let mut rules = on_node.clone();
    let writes = |rule: &LinuxDeviceCgroup| rule.access().as_deref().is_none_or(|access| access.contains('w'));
    let may_write = |device: &_| on_node.iter().any(|rule| is_for(rule, device) && writes(rule));

    let mut devices = Vec::new();
    for (mut device, writable) in own.into_iter().map(|device| (device.clone(), may_write(&device))).chain(mounted) {
        let path = device.path().clone();
        if device.typ() == LinuxDeviceType::B {
            let name = pod.shares().note(container, &path, writable);
            let attach = async { pod.vm().attach_volume(&name, open(&device, writable)?).await };
            let (major, minor) = attach.await.with_context(|| format!("cannot attach the block device {path:?}"))?;
            for (rule, _) in rules.iter_mut().zip(&on_node).filter(|(_, rule)| is_for(rule, &device)) {
                rule.set_major(Some(major.into())).set_minor(Some(minor.into()));
            }
            device.set_major(major.into()).set_minor(minor.into());
        } else if !is_the_guests_own(device.major(), device.minor()) {
            return Err(unsupported(format!("the node's character device {path:?}, from hostPath or a device plugin")));
        }
        devices.push(device);
    }
    linux.set_devices(Some(devices));
    linux.resources_mut().get_or_insert_default().set_devices(Some(rules));
    Ok(())
}

fn is_for(rule: &LinuxDeviceCgroup, device: &LinuxDevice) -> bool {
    (rule.typ(), rule.major(), rule.minor()) == (Some(device.typ()), Some(device.major()), Some(device.minor()))
}

fn open(device: &LinuxDevice, writable: bool) -> Result<File> {
    let facts = fs::read_to_string(format!("/sys/dev/block/{}:{}/uevent", device.major(), device.minor()))?;
    let name = facts.lines().find_map(|line| line.strip_prefix("DEVNAME=")).context("it has no name on the node")?;
    let file = File::options().read(true).write(writable).open(Path::new("/dev").join(name))?;
    let number = makedev(device.major() as u64, device.minor() as u64);
    ensure!(file.metadata()?.rdev() == number, "/dev/{name} is another device");
    Ok(file)
}
