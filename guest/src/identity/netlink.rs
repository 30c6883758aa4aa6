//! Just enough netlink for links, addresses, routes and sockets.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const HEADER: usize = size_of::<libc::nlmsghdr>();
/// The kernel fills no more than a page of a dump unless it has seen a larger buffer.
const REPLY_BYTES: usize = 4096;

pub struct Netlink(OwnedFd);

pub struct Message(Vec<u8>);

impl Message {
    pub fn new(kind: u16, flags: i32, body: &[u8]) -> Self {
        // Every request ends in an acknowledgement, or, if it is a dump, in `NLMSG_DONE` instead.
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        Self([&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat())
    }

    pub fn with(mut self, attribute: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(attribute.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

impl Netlink {
    pub fn open(protocol: SockProtocol) -> io::Result<Self> {
        Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?))
    }

    /// Returns the bodies of the replies.
    pub fn request(&self, Message(mut message): Message) -> io::Result<Vec<Vec<u8>>> {
        let length = message.len() as u32;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        send(self.0.as_raw_fd(), &message, MsgFlags::empty())?;
        let (mut buffer, mut bodies) = ([0; REPLY_BYTES], Vec::new());
        loop {
            let length = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..length];
            while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
                let (reply, next) = rest.split_at(u32::from_ne_bytes([a, b, c, d]).next_multiple_of(4) as usize);
                let body = &reply[HEADER..];
                if let libc::NLMSG_ERROR | libc::NLMSG_DONE = u16::from_ne_bytes([low, high]).into() {
                    let status = body.first_chunk().map_or(0, |&status| i32::from_ne_bytes(status));
                    return if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(bodies) };
                }
                bodies.push(body.to_vec());
                rest = next;
            }
        }
    }
}
