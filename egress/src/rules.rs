//! The packet rules. Each change is one nftables transaction.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::Policy;
use crate::interface::Interface;
use crate::routing::FOR_GUEST;
use crate::tap::NAME as TAP;

/// The mark of a connection that the namespace itself opened.
const OWN_CONNECTION: u32 = 1;
const NEIGHBOUR_DISCOVERY: &str = "133-137";

pub fn install(interface: &Interface, loopback_port: u16, policy: Policy) -> Result<()> {
    let for_each_address = |field: &str, action: &str| -> String {
        let addresses = interface.network.addresses.iter().map(|(address, _)| address);
        addresses.map(|ip| format!("{} {field} {ip} {action}\n", if ip.is_ipv4() { "ip" } else { "ip6" })).collect()
    };
    let cni = interface.index;
    let accept_own_source = for_each_address("saddr", "accept");
    let mark_for_guest = for_each_address("daddr", &format!("iif {cni} meta mark set {FOR_GUEST}"));
    let outbound = outbound(policy);
    // Connection tracking reassembles fragments before any of these chains, and it relates an ICMP
    // error to a connection only if the error is addressed to that connection's peer.
    nft(&format!(
        "table inet tiffin {{
            chain sources {{
                type filter hook prerouting priority raw; policy drop
                iifname != {TAP} accept
                {accept_own_source}
            }}
            chain diverted {{
            }}
            chain steer {{
                type filter hook prerouting priority mangle
                icmpv6 type {NEIGHBOUR_DISCOVERY} accept
                iif lo ip daddr 127.0.0.1 meta l4proto tcp ct direction original tproxy ip to 127.0.0.1:{loopback_port}
                ct mark {OWN_CONNECTION} accept
                iif {cni} ct direction original jump diverted
                iifname {TAP} meta mark set {FOR_GUEST}
                {mark_for_guest}
            }}
            chain output {{
                type filter hook output priority filter
                ct state new ct mark set {OWN_CONNECTION}
            }}
            chain input {{
                type filter hook input priority filter
                iifname {TAP} drop
            }}
            chain outbound {{
                {outbound}
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop
                iifname {TAP} oifname {TAP} drop
                # A stray segment must not pass for a connection that was opened from outside.
                oifname {TAP} ct state new tcp flags & (syn | ack) != syn drop
                oifname {TAP} accept
                iifname {TAP} ct direction reply accept
                iifname {TAP} goto outbound
            }}
        }}"
    ))
}

pub fn replace(policy: Policy) -> Result<()> {
    nft(&format!("flush chain inet tiffin outbound\nadd rule inet tiffin outbound {}", outbound(policy)))
}

/// Keeps connections to this port for the namespace itself.
pub fn divert(port: Option<u16>) -> Result<()> {
    let rule = port.map(|port| format!("add rule inet tiffin diverted tcp dport {port} accept"));
    nft(&format!("flush chain inet tiffin diverted\n{}", rule.unwrap_or_default()))
}

/// The rule for connections that the guest opens. A denied one is reset, so that it fails at once.
fn outbound(policy: Policy) -> &'static str {
    match policy {
        Policy::Deny => "ct direction original reject with tcp reset",
        Policy::Unrestricted => "accept",
    }
}

fn nft(script: &str) -> Result<()> {
    let mut nft = Command::new("nft");
    nft.args(["-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut nft = nft.spawn().context("cannot run nft, which the node needs from its nftables package")?;
    writeln!(nft.stdin.take().context("nft has no input")?, "{script}")?;
    let output = nft.wait_with_output()?;
    ensure!(output.status.success(), "nft refused the rules: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
