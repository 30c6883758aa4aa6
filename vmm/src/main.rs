//! The monitor: one process that is either a running VM or a frozen state of one.
//!
//! It knows no container and no Kubernetes, opens nothing by itself, and is driven by the requests
//! of [`tiffin_proto::monitor`] on its standard input.

mod boot;
mod bus;
mod console;
mod cpu;
mod disk;
mod frozen;
mod jail;
mod layout;
mod lifecycle;
mod machine;
mod memory;
mod virtio;

use std::fmt::Display;
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};

fn main() {
    std::panic::set_hook(Box::new(|panic| exit_with(panic)));
    // SAFETY: standard input is open, and nothing else in this program uses it.
    let channel = unsafe { OwnedFd::from_raw_fd(libc::STDIN_FILENO) };
    if let Err(error) = jail::enter().and_then(|()| lifecycle::serve(channel)) {
        exit_with(format_args!("{error:#}"));
    }
}

/// While a VM runs, standard error is its console log. A full log is no reason to stop.
fn report(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "tiffin-vmm: {message}");
}

/// Ends the whole VM, from any thread.
fn exit_with(reason: impl Display) -> ! {
    report(reason);
    std::process::exit(1)
}
