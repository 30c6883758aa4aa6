//! PID 1 of the guest: it gives a thawed VM its identity, and runs the pod's containers.
//!
//! It has one thread, sleeps while the pod is idle, and does at boot all that does not depend on the pod:
//! a booted guest is the template of every pod, and each page touched after a thaw costs time and memory.

mod agent;
mod boot;
mod cgroup;
mod clock;
mod container;
mod host;
mod hotplug;
mod identity;
mod pod;
mod process;
mod storage;
mod text;
mod thrashing;

fn main() {
    let Err(error) = boot::prepare().and_then(|()| agent::Agent::new()?.serve());
    eprintln!("tiffin-agent: {error:#}");
    // When PID 1 exits, the kernel panics and resets the machine.
    std::process::exit(1);
}
