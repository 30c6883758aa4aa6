//! Notes every packet that reaches the lab's own addresses.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::subject;

/// IPv4, then IPv6.
pub fn lab_addresses() -> Result<[IpAddr; 2]> {
    let read = |name| anyhow::Ok(std::env::var(name).with_context(|| format!("{name} is not set"))?.parse()?);
    Ok([read("TIFFIN_LAB_IPV4")?, read("TIFFIN_LAB_IPV6")?])
}

pub struct Canary(Arc<Mutex<BTreeSet<(IpAddr, &'static str)>>>);

impl Canary {
    pub fn start() -> Result<Self> {
        let tap = socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll)?;
        let (mut tap, canary) = (File::from(tap), Self(Arc::default()));
        let seen = Arc::downgrade(&canary.0);
        std::thread::spawn(move || {
            let mut head = [0; 64];
            while let (Ok(_), Some(seen)) = (tap.read(&mut head), seen.upgrade()) {
                seen.lock().unwrap().extend(classify(&head));
            }
        });
        Ok(canary)
    }

    /// The kinds of packet that have come from each of these addresses, since the last call for them.
    pub fn take(&self, from: &[IpAddr]) -> Vec<(IpAddr, &'static str)> {
        self.0.lock().unwrap().extract_if(.., |(source, _)| from.contains(source)).collect()
    }
}

/// Leaves out a subject's replies to the test.
fn classify(packet: &[u8; 64]) -> Option<(IpAddr, &'static str)> {
    const FRAGMENT: u8 = 44;
    let (source, protocol, payload): (IpAddr, _, _) = match packet[0] >> 4 {
        4 => {
            let is_fragment = u16::from_be_bytes([packet[6], packet[7]]) & 0x3fff != 0;
            (<[u8; 4]>::try_from(&packet[12..16]).ok()?.into(), if is_fragment { FRAGMENT } else { packet[9] }, 20)
        }
        6 => (<[u8; 16]>::try_from(&packet[8..24]).ok()?.into(), packet[6], 40),
        _ => return None,
    };
    let kind = match protocol {
        6 if packet[payload..].starts_with(&subject::PORT.to_be_bytes()) => return None,
        6 => "tcp",
        17 => "udp",
        1 | 58 => "icmp",
        FRAGMENT => "fragment",
        _ => "other",
    };
    Some((source, kind))
}
