//! What a new process does between its birth and its program, with libcontainer's parts.

use std::convert::Infallible;
use std::env::set_current_dir;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use libcontainer::rootfs::RootFS;
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use libcontainer::{capabilities, seccomp};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::prctl;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Gid;
use tiffin_proto::guest::oci;

use crate::process::ChildStdio;

const NONE: Option<&str> = None;
const MAX_PASSWD_BYTES: u64 = 1 << 20;

/// Fills the caller's new mount namespace, and leaves it nothing but `rootfs`.
pub fn build_root(spec: &oci::Spec, rootfs: &Path, volumes: impl Iterator<Item = oci::Mount>) -> Result<()> {
    let mut spec = spec.clone();
    spec.mounts_mut().get_or_insert_default().extend(volumes);
    RootFS::new().prepare_rootfs(&spec, rootfs, false, true).context("cannot mount the container's file systems")?;
    LinuxSyscall.pivot_rootfs(rootfs)?;
    if let Some(process) = spec.process() {
        let cwd = process.cwd();
        fs::create_dir_all(cwd).with_context(|| format!("cannot make the working directory {}", cwd.display()))?;
    }
    if let Some(linux) = spec.linux() {
        for path in linux.readonly_paths().iter().flatten() {
            protect(path).with_context(|| format!("cannot make {path} read-only"))?;
        }
        for path in linux.masked_paths().iter().flatten() {
            mask(path).with_context(|| format!("cannot mask {path}"))?;
        }
    }
    if spec.root().as_ref().and_then(oci::Root::readonly) == Some(true) {
        remount("/", MsFlags::MS_RDONLY)?;
    }
    Ok(())
}

pub fn remount(path: impl AsRef<Path>, flags: MsFlags) -> Result<()> {
    Ok(mount(NONE, path.as_ref(), NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | flags, NONE)?)
}

fn protect(path: &str) -> Result<()> {
    match mount(Some(path), path, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE) {
        Ok(()) => remount(path, MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC),
        Err(Errno::ENOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn mask(path: &str) -> nix::Result<()> {
    match mount(Some("/dev/null"), path, NONE, MsFlags::MS_BIND, NONE) {
        Err(Errno::ENOTDIR) => mount(Some("tmpfs"), path, Some("tmpfs"), MsFlags::MS_RDONLY, NONE),
        Err(Errno::ENOENT) => Ok(()),
        masked => masked,
    }
}

/// Gives up what `process` is not to have, and runs its program. The caller is in the container's namespaces.
pub fn run(spec: &oci::Spec, process: &oci::Process, stdio: ChildStdio) -> Result<Infallible> {
    let mut command = command(process)?;
    stdio.connect(process)?;
    let cwd = process.cwd();
    set_current_dir(cwd).with_context(|| format!("cannot enter the working directory {}", cwd.display()))?;
    confine(process, spec.linux().as_ref().and_then(|linux| linux.seccomp().as_ref()))?;
    let (error, program) = (command.exec(), command.get_program());
    if error.kind() == ErrorKind::NotFound && !program.as_encoded_bytes().contains(&b'/') {
        bail!("cannot run {program:?}: executable file not found in $PATH");
    }
    bail!("cannot run {program:?}: {error}")
}

fn command(process: &oci::Process) -> Result<Command> {
    let (program, args) = process.args().as_deref().and_then(<[_]>::split_first).context("the command is empty")?;
    let variables = process.env().iter().flatten().filter_map(|variable| variable.split_once('='));
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(variables.clone());
    if !variables.into_iter().any(|(name, value)| name == "HOME" && !value.is_empty()) {
        let passwd = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd");
        let home = passwd.ok().and_then(|passwd| home(passwd, process.user().uid()));
        command.env("HOME", home.as_deref().unwrap_or("/"));
    }
    Ok(command)
}

/// Not through the C library, which would load the image's own name service modules.
fn home(passwd: impl Read, uid: u32) -> Option<String> {
    BufReader::new(passwd.take(MAX_PASSWD_BYTES)).lines().map_while(Result::ok).find_map(|line| {
        let mut fields = line.split(':');
        (fields.nth(2)?.parse() == Ok(uid)).then(|| fields.nth(2).map(String::from))?
    })
}

fn confine(process: &oci::Process, filter: Option<&oci::LinuxSeccomp>) -> Result<()> {
    let user = process.user();
    for limit in process.rlimits().iter().flatten() {
        LinuxSyscall.set_rlimit(limit).with_context(|| format!("cannot set the limit {}", limit.typ()))?;
    }
    umask(Mode::from_bits_truncate(user.umask().unwrap_or(0o022)));
    let groups: Vec<_> = user.additional_gids().iter().flatten().copied().map(Gid::from_raw).collect();
    LinuxSyscall.set_groups(&groups)?;
    LinuxSyscall.set_id(user.uid().into(), user.gid().into()).context("cannot become the container's user")?;

    // A filter needs a capability or the promise of no new privileges. The later it comes, the less it has to allow.
    let apply_filter =
        || filter.map(seccomp::initialize_seccomp).transpose().context("cannot apply the seccomp profile");
    let no_new_privileges = process.no_new_privileges() == Some(true);
    if !no_new_privileges {
        apply_filter()?;
    }
    if let Some(capabilities) = process.capabilities() {
        capabilities::drop_privileges(capabilities, &LinuxSyscall).context("cannot set the capabilities")?;
    }
    if no_new_privileges {
        prctl::set_no_new_privs()?;
        apply_filter()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_home_comes_from_the_images_passwd() {
        let passwd = "broken\nroot:x:0:0:root:/root:/bin/sh\napp:x:1000:0::/srv/app:/bin/sh\n".as_bytes();
        assert_eq!(home(passwd, 1000).as_deref(), Some("/srv/app"));
        assert_eq!(home(passwd, 7), None);
    }
}
