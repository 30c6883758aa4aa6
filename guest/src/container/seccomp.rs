//! A container's seccomp profile, compiled once for all its processes.
//!
//! libcontainer would compile it in each, and it swaps the operands of `SCMP_CMP_MASKED_EQ`, by which the
//! default profile forbids new namespaces.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use libc::{BPF_ABS, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, SECCOMP_RET_ERRNO, sock_filter};
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use tiffin_proto::guest::oci::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator, Spec};

/// The kernel runs a filter for every system call when it is loaded, so a search beats a list.
const BINARY_TREE: u32 = 2;

pub struct Filter(Vec<sock_filter>);

impl Filter {
    pub fn of(spec: &Spec) -> Result<Option<Self>> {
        let profile = spec.linux().as_ref().and_then(|linux| linux.seccomp().as_ref());
        profile.map(Self::compile).transpose().context("cannot compile the seccompProfile")
    }

    /// The guest runs only 64-bit programs, so the profile's other architectures need no rules.
    fn compile(profile: &LinuxSeccomp) -> Result<Self> {
        let default = action(profile.default_action(), profile.default_errno_ret())?;
        let (mut context, mut newest) = (ScmpFilterContext::new(default)?, 0);
        for rule in profile.syscalls().iter().flatten() {
            let action = action(rule.action(), rule.errno_ret())?;
            let alternatives = alternatives(rule.args().as_deref().unwrap_or_default());
            // Profiles also name the calls of other architectures.
            for call in rule.names().iter().filter_map(|name| ScmpSyscall::from_name(name).ok()) {
                newest = newest.max(call.into());
                for conditions in alternatives.iter().filter(|_| action != default) {
                    context.set_ctl_optimize(BINARY_TREE)?.add_rule_conditional(action, call, conditions)?;
                }
            }
        }
        let denies = !matches!(default, ScmpAction::Allow | ScmpAction::Log | ScmpAction::Trace(_));
        let preface = denies.then(|| unknown_after(newest as u32));
        Ok(Self(preface.into_iter().flatten().chain(export(&context)?).collect()))
    }

    /// Needs `CAP_SYS_ADMIN`, or the promise of no new privileges.
    pub fn apply(&self) -> Result<()> {
        let program = libc::sock_fprog { len: self.0.len().try_into()?, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the call only reads `program` and its instructions, which outlive it.
        let applied = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) };
        Errno::result(applied).map(drop).context("cannot apply the seccompProfile")
    }
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<ScmpAction> {
    if action == LinuxSeccompAction::ScmpActNotify {
        bail!("tiffin does not support {action}: a listener on the node cannot serve the pod's own kernel");
    }
    Ok(ScmpAction::from_str(&action.to_string(), Some(errno.map_or(libc::EPERM, |errno| errno as i32)))?)
}

/// A rule needs all its conditions. As in runc, one of them is enough if two are about the same argument.
fn alternatives(arguments: &[LinuxSeccompArg]) -> Vec<Vec<ScmpArgCompare>> {
    let conditions = arguments.iter().map(condition);
    let distinct: HashSet<_> = arguments.iter().map(|argument| argument.index()).collect();
    if distinct.len() == arguments.len() { vec![conditions.collect()] } else { conditions.map(|it| vec![it]).collect() }
}

fn condition(argument: &LinuxSeccompArg) -> ScmpArgCompare {
    let value = argument.value();
    let (operator, datum) = match argument.op() {
        LinuxSeccompOperator::ScmpCmpNe => (ScmpCompareOp::NotEqual, value),
        LinuxSeccompOperator::ScmpCmpLt => (ScmpCompareOp::Less, value),
        LinuxSeccompOperator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, value),
        LinuxSeccompOperator::ScmpCmpEq => (ScmpCompareOp::Equal, value),
        LinuxSeccompOperator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, value),
        LinuxSeccompOperator::ScmpCmpGt => (ScmpCompareOp::Greater, value),
        LinuxSeccompOperator::ScmpCmpMaskedEq => (ScmpCompareOp::MaskedEqual(value), argument.value_two().unwrap_or(0)),
    };
    ScmpArgCompare::new(argument.index() as u32, operator, datum)
}

/// A call that is newer than the profile seems not to exist, so that the C library falls back to an older one.
fn unknown_after(newest: u32) -> [sock_filter; 3] {
    [
        sock_filter { code: (BPF_LD | BPF_ABS) as u16, jt: 0, jf: 0, k: 0 },
        sock_filter { code: (BPF_JMP | BPF_JGT) as u16, jt: 0, jf: 1, k: newest },
        sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: SECCOMP_RET_ERRNO | libc::ENOSYS as u32 },
    ]
}

fn export(context: &ScmpFilterContext) -> Result<Vec<sock_filter>> {
    let (mut file, mut bytes) = (File::from(memfd_create("seccomp", MFdFlags::MFD_CLOEXEC)?), Vec::new());
    context.export_bpf(&file)?;
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let (instructions, rest) = bytes.as_chunks::<8>();
    ensure!(rest.is_empty(), "the filter ends in half an instruction");
    let decode = |&[a, b, jt, jf, k @ ..]: &[u8; 8]| sock_filter {
        code: u16::from_ne_bytes([a, b]),
        jt,
        jf,
        k: u32::from_ne_bytes(k),
    };
    Ok(instructions.iter().map(decode).collect())
}

#[cfg(test)]
mod tests {
    use nix::sys::prctl;
    use tiffin_proto::guest::oci::{LinuxSeccompArgBuilder, LinuxSeccompBuilder, LinuxSyscall, LinuxSyscallBuilder};

    use super::*;

    fn rule(names: &[&str], action: LinuxSeccompAction) -> LinuxSyscallBuilder {
        LinuxSyscallBuilder::default().names(Vec::from_iter(names.iter().map(|&name| name.into()))).action(action)
    }

    fn compile(rules: Vec<LinuxSyscall>) -> Result<Filter> {
        let profile = LinuxSeccompBuilder::default().default_action(LinuxSeccompAction::ScmpActErrno).syscalls(rules);
        Filter::compile(&profile.build()?)
    }

    #[test]
    fn a_mask_selects_and_a_newer_call_does_not_exist() {
        let allow = |names| rule(names, LinuxSeccompAction::ScmpActAllow);
        let even = LinuxSeccompArgBuilder::default().op(LinuxSeccompOperator::ScmpCmpMaskedEq).value(1u64);
        let to_end_a_thread = ["exit", "futex", "madvise", "munmap", "rt_sigprocmask", "sigaltstack", "no_such_call"];
        let rules = [allow(&to_end_a_thread), allow(&["getpid"]).args(vec![even.build().unwrap()])];
        let filter = compile(rules.map(|rule| rule.build().unwrap()).into()).unwrap();
        let calls = [(libc::SYS_getpid, 2), (libc::SYS_getpid, 3), (libc::SYS_getppid, 0), (libc::SYS_getcpu, 0)];
        let filtered = std::thread::spawn(move || {
            prctl::set_no_new_privs().unwrap();
            filter.apply().unwrap();
            // SAFETY: these calls read no memory, and write none through null pointers.
            calls.map(|(call, argument)| Errno::result(unsafe { libc::syscall(call, argument, 0, 0) }).err())
        });
        assert_eq!(filtered.join().unwrap(), [None, Some(Errno::EPERM), Some(Errno::EPERM), Some(Errno::ENOSYS)]);
    }

    #[test]
    fn a_listener_is_refused_by_name() {
        let error = compile(vec![rule(&["mount"], LinuxSeccompAction::ScmpActNotify).build().unwrap()]).err().unwrap();
        assert!(error.to_string().contains("SCMP_ACT_NOTIFY"), "{error}");
    }
}
