//! Blocking requests to the kernel's routing subsystem.

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

pub struct Netlink(Socket);

impl Netlink {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self).context("cannot open a netlink socket")
    }

    pub fn list(&self, request: Message) -> Result<Vec<Message>> {
        self.call(request, NLM_F_DUMP)
    }

    pub fn create(&self, request: Message) -> Result<()> {
        self.call(request, NLM_F_ACK | NLM_F_CREATE).map(drop)
    }

    pub fn change(&self, request: Message) -> Result<()> {
        self.call(request, NLM_F_ACK).map(drop)
    }

    fn call(&self, request: Message, flags: u16) -> Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkMessage::<Message>::deserialize(rest)?;
                rest = rest.get(reply.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
                match reply.payload {
                    NetlinkPayload::InnerMessage(message) => replies.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io().into());
                    }
                    _ => return Ok(replies),
                }
            }
        }
    }
}
