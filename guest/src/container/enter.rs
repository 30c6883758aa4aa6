//! What a new process does between its birth and its program, with libcontainer's parts.

use std::convert::Infallible;
use std::env::{current_dir, set_current_dir};
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use libcontainer::{capabilities, seccomp};
use nix::sys::prctl;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Gid;
use tiffin_proto::guest::oci;

use crate::process::ChildStdio;

const MAX_PASSWD_BYTES: u64 = 1 << 20;

/// Gives up what `process` is not to have, and runs its program. The caller is in the container's namespaces.
pub fn run(spec: &oci::Spec, process: &oci::Process, stdio: ChildStdio) -> Result<Infallible> {
    let mut command = command(process)?;
    stdio.connect(process)?;
    let cwd = process.cwd();
    // Asking back fails for a directory outside the root, such as one of the agent's under /proc/self/fd.
    set_current_dir(cwd)
        .and_then(|()| current_dir())
        .with_context(|| format!("cannot enter the working directory {}", cwd.display()))?;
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
