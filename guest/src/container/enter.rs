//! What a new process does between its birth and its program.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env::set_current_dir;
use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use libcontainer::capabilities::drop_privileges;
use libcontainer::syscall::Syscall;
use libcontainer::syscall::linux::LinuxSyscall;
use nix::sys::prctl;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, Gid, eaccess, execve};
use tiffin_proto::guest::oci;

use super::seccomp::Filter;
use crate::process::ChildStdio;

const SHELL: &str = "/bin/sh";
const MAX_PASSWD_BYTES: u64 = 1 << 20;

pub fn args(process: &oci::Process) -> &[String] {
    process.args().as_deref().unwrap_or_default()
}

/// The caller is in the container's namespaces, as for all that follows.
pub fn words(line: &str) -> Result<Vec<String>> {
    match Path::new(SHELL).exists() {
        true => Ok([SHELL, "-c", line].map(String::from).into()),
        false => shlex::split(line).context("the command has an open quote"),
    }
}

/// Gives up what `process` is not to have, and runs a program.
pub fn run(filter: Option<&Filter>, process: &oci::Process, args: &[String], stdio: ChildStdio) -> Result<Infallible> {
    let program = args.first().context("the command is empty")?;
    // First, or a link at /etc/passwd could lead through one of the agent's descriptors.
    stdio.connect(process)?;
    let (search_path, env) = environment(process)?;
    let args = args.iter().map(|arg| CString::new(arg.as_str())).collect::<Result<Vec<_>, _>>();
    let args = args.context("the command holds a NUL character")?;
    let late = descend(filter, process)?;
    let failed = || format!("cannot run {program:?}");
    let path = find(program, search_path).with_context(failed)?;
    late.map(Filter::apply).transpose()?;
    execve(&path, &args, &env).map_err(std::io::Error::from).with_context(failed)
}

/// The same without a program. The caller has to exit without dropping anything.
pub fn stay(filter: Option<&Filter>, process: &oci::Process, stdio: ChildStdio) -> Result<()> {
    let (mut process, reports) = (process.clone(), stdio.reports.as_raw_fd());
    // Running a program would take these from any user but root.
    if let (1.., Some(mut sets)) = (process.user().uid(), process.capabilities().clone()) {
        let kept = sets.ambient().clone();
        sets.set_effective(kept.clone()).set_permitted(kept);
        process.set_capabilities(Some(sets));
    }
    stdio.connect(&process)?;
    descend(filter, &process)?.map(Filter::apply).transpose()?;
    // To the agent, this is the start of the program.
    Ok(nix::unistd::close(reports)?)
}

/// Gives the filter if it is still to be applied.
fn descend<'a>(filter: Option<&'a Filter>, process: &oci::Process) -> Result<Option<&'a Filter>> {
    let cwd = process.cwd();
    set_current_dir(cwd).with_context(|| format!("cannot enter the working directory {}", cwd.display()))?;
    become_user(process)?;
    // A filter needs a capability or the promise of no new privileges. The later it comes, the less it has to allow.
    let (early, late) = if process.no_new_privileges() == Some(true) {
        prctl::set_no_new_privs()?;
        (None, filter)
    } else {
        (filter, None)
    };
    early.map(Filter::apply).transpose()?;
    limit_capabilities(process).map(|()| late)
}

/// `PATH`, and all the variables.
fn environment(process: &oci::Process) -> Result<(&str, Vec<CString>)> {
    let pairs = process.env().iter().flatten().filter_map(|variable| variable.split_once('='));
    let (mut variables, home): (BTreeMap<_, _>, _);
    variables = pairs.clone().collect();
    if variables.get("HOME").is_none_or(|home| home.is_empty()) {
        let passwd = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd");
        home = passwd.ok().and_then(|passwd| home_of(process.user().uid(), passwd));
        variables.insert("HOME", home.as_deref().unwrap_or("/"));
    }
    let env = variables.iter().map(|(name, value)| {
        CString::new([*name, value].join("=")).with_context(|| format!("the variable {name:?} holds a NUL character"))
    });
    let search_path = pairs.rev().find(|&(name, _)| name == "PATH").map_or("", |(_, value)| value);
    Ok((search_path, env.collect::<Result<_>>()?))
}

/// Not through the C library, which would load the image's own name service modules.
fn home_of(uid: u32, passwd: impl Read) -> Option<String> {
    BufReader::new(passwd.take(MAX_PASSWD_BYTES)).split(b'\n').map_while(Result::ok).find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(':');
        (fields.nth(2)?.parse() == Ok(uid)).then(|| fields.nth(2).map(String::from))?
    })
}

/// Not by `execvp`, which would hand a program for another processor to the shell.
fn find(program: &str, search_path: &str) -> Result<CString> {
    if program.contains('/') {
        return Ok(CString::new(program)?);
    }
    let mut paths = search_path.split(':').map(|directory| Path::new(directory).join(program));
    let path = paths.find(|path| path.is_file() && eaccess(path, AccessFlags::X_OK).is_ok());
    Ok(CString::new(path.context("executable file not found in $PATH")?.into_os_string().into_vec())?)
}

/// Keeps the capabilities.
fn become_user(process: &oci::Process) -> Result<()> {
    let user = process.user();
    for limit in process.rlimits().iter().flatten() {
        LinuxSyscall.set_rlimit(limit).with_context(|| format!("cannot set the limit {}", limit.typ()))?;
    }
    umask(Mode::from_bits_truncate(user.umask().unwrap_or(0o022)));
    let groups: Vec<_> = user.additional_gids().iter().flatten().copied().map(Gid::from_raw).collect();
    LinuxSyscall.set_groups(&groups).context("cannot join the container's groups")?;
    LinuxSyscall.set_id(user.uid().into(), user.gid().into()).context("cannot become the container's user")
}

fn limit_capabilities(process: &oci::Process) -> Result<()> {
    let Some(mut sets) = process.capabilities().clone() else {
        return Ok(());
    };
    // containerd leaves an empty set out, which libcontainer takes for one to keep.
    let [effective, permitted] = [sets.effective(), sets.permitted()].map(|set| Some(set.clone().unwrap_or_default()));
    drop_privileges(sets.set_effective(effective).set_permitted(permitted), &LinuxSyscall)
        .context("cannot set the capabilities")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_users_home_comes_from_the_images_passwd() {
        let passwd = &b"broken\nroot:x:0:0:Jos\xe9:/root:/bin/sh\napp:x:1000:0::/srv/app:/bin/sh\n"[..];
        assert_eq!(home_of(1000, passwd).as_deref(), Some("/srv/app"));
        assert_eq!(home_of(7, passwd), None);
    }

    #[test]
    fn the_search_passes_over_what_cannot_run() {
        let (plain, nested) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(plain.path().join("sh"), "").unwrap();
        fs::create_dir(nested.path().join("sh")).unwrap();
        let decoys = format!("{}:{}", plain.path().display(), nested.path().display());
        assert_eq!(find("sh", &format!("{decoys}:/bin")).unwrap().as_c_str(), c"/bin/sh");
        assert!(find("sh", &decoys).unwrap_err().to_string().contains("not found in $PATH"));
    }
}
