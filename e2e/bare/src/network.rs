//! A bare tap between a guest and a test or benchmark, with no bridge and no rules.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use tiffin_egress::{TAP, create_tap};
use tiffin_proto::guest::Network;
use tiffin_vm::Home;

pub const HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const MTU: u32 = 1500;

pub fn guest() -> Network {
    Network { mac: MAC, mtu: MTU, addresses: vec![(GUEST.into(), 32)] }
}

/// For tiffin, whose monitor is handed its tap.
pub fn connect(home: &mut Home) -> Result<()> {
    (home.tap, home.identity.network) = (Some(in_new_namespace(create_tap)?), Some(guest()));
    Ok(())
}

/// For a peer, which opens its tap by name.
pub fn add_tap() -> Result<()> {
    in_new_namespace(|| ip(&format!("tuntap add {TAP} mode tap vnet_hdr")))
}

/// The thread stays there, so its next monitor and its next socket are on this tap. Thus all VMs can have the same
/// address, and each tap ends with its VM.
fn in_new_namespace<T>(make_tap: impl FnOnce() -> Result<T>) -> Result<T> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    let tap = make_tap()?;
    let mac = MAC.map(|byte| format!("{byte:02x}")).join(":");
    ip(&format!("link set {TAP} address {mac} mtu {MTU} arp off up"))?;
    ip(&format!("address add {HOST} peer {GUEST} dev {TAP}")).map(|()| tap)
}

fn ip(arguments: &str) -> Result<()> {
    let output = Command::new("ip").args(arguments.split(' ')).output().context("cannot run ip")?;
    ensure!(output.status.success(), "`ip {arguments}` failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
