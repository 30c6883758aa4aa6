//! A socket device with one stream: from the monitor's owner to the guest's agent.
//!
//! Data moves straight between guest memory and the owner's socket, so nothing is buffered here. After a
//! thaw, the old stream is reset and the new one opened through the same queue, so the guest sees them
//! in that order. The transport-reset event has a queue of its own, and could reset the new stream too.

use std::collections::VecDeque;
use std::io::ErrorKind::WouldBlock;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tiffin_proto::guest::VSOCK_PORT;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vm_memory::ByteValued;

use super::{Buffers, Cause, Description, Device, Ring};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HOST_CID: u64 = 2;
const GUEST_CID: u64 = 3;
const STREAM: u16 = 1;
/// How many bytes the guest may have in its transmit queue.
const WINDOW: u32 = 1 << 20;
const MAX_NOTICES: usize = 64;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;

#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
struct Header {
    source_cid: u64,
    destination_cid: u64,
    source_port: u32,
    destination_port: u32,
    length: u32,
    kind: u16,
    operation: u16,
    flags: u32,
    window: u32,
    consumed: u32,
}

// SAFETY: it has only integers, and no padding.
unsafe impl ByteValued for Header {}

/// The host's port and the guest's.
type Ports = (u32, u32);

#[derive(Default, Serialize, Deserialize)]
pub struct VsockState {
    port: u32,
}

#[derive(PartialEq, Eq)]
enum Phase {
    Connecting,
    /// The agent does not listen yet.
    Refused,
    Open,
    Closed,
}

pub struct Vsock {
    socket: UnixStream,
    ports: Ports,
    phase: Phase,
    /// Packets without data that wait for a buffer.
    notices: VecDeque<(Ports, u16)>,
    readable: bool,
    /// Bytes to the guest: sent, and how far it lets us send.
    sent: u32,
    limit: u32,
    /// Bytes from the guest: passed on, the count that it last heard, and those of a packet that is half done.
    consumed: u32,
    reported: u32,
    partial: usize,
}

impl Vsock {
    /// `socket` must not block.
    pub fn new(state: &VsockState, socket: UnixStream) -> Self {
        let ports = (state.port % (1 << 30) + 1, VSOCK_PORT);
        let notices = [((state.port, VSOCK_PORT), RESET), (ports, REQUEST)].into();
        let phase = Phase::Connecting;
        Self { socket, ports, phase, notices, readable: true, sent: 0, limit: 0, consumed: 0, reported: 0, partial: 0 }
    }

    pub fn save(&self) -> VsockState {
        VsockState { port: self.ports.0 }
    }

    fn notify(&mut self, ports: Ports, operation: u16) {
        let notice = (ports, operation);
        if (ports == self.ports || self.notices.len() < MAX_NOTICES) && !self.notices.contains(&notice) {
            self.notices.push_back(notice);
        }
    }

    fn close(&mut self) {
        self.phase = Phase::Closed;
        self.notify(self.ports, RESET);
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// False if the owner's socket is full, and the packet has to wait.
    fn take_packet(&mut self, packet: &mut Buffers) -> Result<bool> {
        let header: Header = packet.get()?;
        let ports = (header.destination_port, header.source_port);
        if ports != self.ports {
            if header.operation != RESET {
                self.notify(ports, RESET);
            }
            return Ok(true);
        }
        self.limit = header.consumed.wrapping_add(header.window);
        match (&self.phase, header.operation) {
            (Phase::Connecting, RESPONSE) => self.phase = Phase::Open,
            (Phase::Connecting, RESET) => self.phase = Phase::Refused,
            (Phase::Open, RESET | SHUTDOWN) => self.close(),
            (Phase::Open, CREDIT_REQUEST) => self.notify(ports, CREDIT_UPDATE),
            (Phase::Open, DATA) => return Ok(self.pass_on(packet.take(header.length as usize))),
            _ => {}
        }
        Ok(true)
    }

    fn pass_on(&mut self, mut data: Buffers) -> bool {
        data.skip(self.partial);
        while !data.is_empty() && self.phase == Phase::Open {
            match data.write_to(&self.socket) {
                Ok(count) => self.partial += count,
                Err(error) if error.kind() == WouldBlock => return false,
                Err(_) => self.close(),
            }
        }
        self.consumed = self.consumed.wrapping_add(std::mem::take(&mut self.partial) as u32);
        if self.consumed.wrapping_sub(self.reported) >= WINDOW / 16 {
            self.notify(self.ports, CREDIT_UPDATE);
        }
        true
    }

    /// Fills `room` with the next packet for the guest, if there is one, and gives its length.
    fn next_packet(&mut self, room: &mut Buffers) -> Result<Option<usize>> {
        ensure!(room.len() > size_of::<Header>(), "a receive buffer has no room for a packet");
        let mut front = room.take(size_of::<Header>());
        let ((ports, operation), length) = match self.notices.pop_front() {
            Some(notice) => (notice, 0),
            None => match room.take(self.credit()).read_from(&self.socket) {
                Ok(length @ 1..) => ((self.ports, DATA), length),
                Err(error) if error.kind() == WouldBlock => {
                    self.readable = false;
                    return Ok(None);
                }
                _ => {
                    self.close();
                    return Ok(None);
                }
            },
        };
        self.sent = self.sent.wrapping_add(length as u32);
        if ports == self.ports {
            self.reported = self.consumed;
        }
        let header = Header {
            source_cid: HOST_CID,
            destination_cid: GUEST_CID,
            source_port: ports.0,
            destination_port: ports.1,
            length: length as u32,
            kind: STREAM,
            operation,
            flags: 0,
            window: WINDOW,
            consumed: self.consumed,
        };
        Ok(Some(front.put(header.as_slice()) + length))
    }

    fn credit(&self) -> usize {
        (self.limit.wrapping_sub(self.sent) as i32).max(0) as usize
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        Description { kind: VIRTIO_ID_VSOCK, features: &[], queues: 3, busy: true }
    }

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().into()
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn wants_retry(&self) -> bool {
        self.phase == Phase::Refused
    }

    fn process(&mut self, rings: &mut [Ring], cause: Cause) -> Result<()> {
        self.readable |= cause == Cause::Host;
        if cause == Cause::Retry && self.phase == Phase::Refused {
            self.phase = Phase::Connecting;
            self.notify(self.ports, REQUEST);
        }
        while let Some(mut chain) = rings[TRANSMIT].pop()? {
            if !self.take_packet(&mut chain.readable)? {
                rings[TRANSMIT].put_back(1);
                break;
            }
            rings[TRANSMIT].complete(&[(chain.head, 0)])?;
        }
        while (!self.notices.is_empty() || self.phase == Phase::Open && self.readable && self.credit() > 0)
            && let Some(mut chain) = rings[RECEIVE].pop()?
        {
            match self.next_packet(&mut chain.writable)? {
                Some(length) => rings[RECEIVE].complete(&[(chain.head, length)])?,
                None => rings[RECEIVE].put_back(1),
            }
        }
        Ok(())
    }
}
