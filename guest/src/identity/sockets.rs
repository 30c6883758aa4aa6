//! Resets the connections that a thawed guest has inherited.

use std::io;
use std::net::IpAddr;
use std::ops::Range;

use nix::sys::socket::SockProtocol;

use super::netlink::{Message, Netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;

const CLOSE: u32 = 1 << 7;
const LISTEN: u32 = 1 << 10;
/// The twelve classic TCP states but those with no peer. A connected UDP socket counts as established.
const CONNECTED: u32 = 0xfff & !(CLOSE | LISTEN);

/// Where an `inet_diag_msg` has its `inet_diag_sockid`, and that its peer's address.
const ID: Range<usize> = 4..52;
const PEER: usize = 20;

pub struct Sockets(Netlink);

impl Sockets {
    pub fn open() -> io::Result<Self> {
        Netlink::open(SockProtocol::NetlinkSockDiag).map(Self)
    }

    /// Listeners and loopback connections live on.
    pub fn reset_outside_connections(&self) -> io::Result<()> {
        for family in [libc::AF_INET, libc::AF_INET6] {
            for protocol in [libc::IPPROTO_TCP, libc::IPPROTO_UDP] {
                // An `inet_diag_req_v2`.
                let request = |kind, flags, id: &[u8]| {
                    let body = [&[family as u8, protocol as u8, 0, 0], &CONNECTED.to_ne_bytes(), id].concat();
                    self.0.request(Message::new(kind, flags, &body))
                };
                let sockets = request(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &[0; ID.end - ID.start])?;
                for id in sockets.iter().map(|socket| &socket[ID]).filter(|id| has_outside_peer(family, id)) {
                    match request(SOCK_DESTROY, 0, id) {
                        // It has ended meanwhile.
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                        destroyed => drop(destroyed?),
                    }
                }
            }
        }
        Ok(())
    }
}

fn has_outside_peer(family: i32, id: &[u8]) -> bool {
    let peer = match family {
        libc::AF_INET => id[PEER..].first_chunk::<4>().map(|&octets| IpAddr::from(octets)),
        _ => id[PEER..].first_chunk::<16>().map(|&octets| IpAddr::from(octets)),
    };
    peer.is_some_and(|peer| !peer.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n3_only_loopback_peers_are_spared() {
        let cases = [
            ("127.0.0.9", false),
            ("::1", false),
            ("::ffff:127.0.0.1", false),
            ("10.0.0.1", true),
            ("::ffff:10.0.0.1", true),
        ];
        for (peer, outside) in cases {
            let (family, octets) = match peer.parse().unwrap() {
                IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
                IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
            };
            assert_eq!(has_outside_peer(family, &[&[0; PEER], &octets[..], &[0; 24]].concat()), outside, "{peer}");
        }
    }
}
