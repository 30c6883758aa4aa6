//! An Ethernet device over a tap. Both carry the same header, so offloads pass straight through.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::{Cause, Description, Device, Ring};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER_BYTES: usize = 12;
const MAX_PACKET_BYTES: usize = HEADER_BYTES + 18 + 65_535;
/// Linux needs 43. Without a limit, a packet might fit no turn, and be tried for ever.
const MAX_BUFFERS_PER_PACKET: usize = 48;

pub struct Net {
    tap: Option<File>,
    /// The tap has not yet said that it is empty.
    readable: bool,
    packet: Vec<u8>,
    /// The length of a packet that waits for room in the guest. It is not frozen: it was sent to this VM.
    waiting: usize,
}

impl Net {
    pub fn new(tap: Option<File>) -> Self {
        Self { tap, readable: true, packet: vec![0; MAX_PACKET_BYTES], waiting: 0 }
    }

    fn receive(&mut self, ring: &mut Ring) -> Result<()> {
        let Some(mut tap) = self.tap.as_ref() else { return Ok(()) };
        while self.readable {
            if self.waiting < HEADER_BYTES {
                self.waiting = tap.read(&mut self.packet).unwrap_or(0).min(MAX_PACKET_BYTES);
                self.readable = self.waiting >= HEADER_BYTES;
            } else if deliver(&mut self.packet[..self.waiting], ring)? {
                self.waiting = 0;
            } else {
                break;
            }
        }
        Ok(())
    }
}

/// Spreads a packet over as many of the guest's buffers as it needs, if there are enough.
fn deliver(packet: &mut [u8], ring: &mut Ring) -> Result<bool> {
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < packet.len() {
        ensure!(chains.len() < MAX_BUFFERS_PER_PACKET, "the receive buffers are too small");
        let Some(chain) = ring.pop()? else {
            ring.put_back(chains.len());
            return Ok(false);
        };
        room += chain.writable.len();
        chains.push(chain);
    }
    packet[HEADER_BYTES - 2..HEADER_BYTES].copy_from_slice(&(chains.len() as u16).to_le_bytes());
    let mut rest = &*packet;
    let filled = chains.iter_mut().map(|chain| {
        let written = chain.writable.put(rest);
        rest = &rest[written..];
        (chain.head, written)
    });
    ring.complete(&filled.collect::<Vec<_>>()).map(|()| true)
}

impl Device for Net {
    fn describe(&self) -> Description {
        let features = &[
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_GUEST_CSUM,
            VIRTIO_NET_F_GUEST_TSO4,
            VIRTIO_NET_F_GUEST_TSO6,
            VIRTIO_NET_F_HOST_TSO4,
            VIRTIO_NET_F_HOST_TSO6,
            VIRTIO_NET_F_MRG_RXBUF,
        ];
        Description { kind: VIRTIO_ID_NET, features, queues: 2, busy: true }
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        self.tap.as_ref().map(File::as_fd)
    }

    fn process(&mut self, rings: &mut [Ring], cause: Cause) -> Result<()> {
        self.readable |= cause == Cause::Host;
        rings[TRANSMIT].serve(|chain| {
            // A packet that the tap refuses is lost, as on a wire.
            let _ = self.tap.as_ref().map(|tap| chain.readable.write_to(tap));
            Ok(0)
        })?;
        self.receive(&mut rings[RECEIVE])
    }
}
