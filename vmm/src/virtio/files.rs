//! virtio-fs, as a relay: the jail can open no file, so a server outside it answers.
//!
//! Each request and each reply follows its length, a little-endian `u32`. Every request has a reply, in order.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use tiffin_proto::guest::{SHARES_TAG, split_frame};
use tiffin_proto::monitor::MAX_FUSE_MESSAGE;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::{Buffers, Cause, Description, Device, Ring};

const MAX_CALLS: usize = 16;
const TAG_BYTES: usize = 36;

pub struct Files {
    server: UnixStream,
    unsent: VecDeque<u8>,
    received: Vec<u8>,
    calls: VecDeque<Call>,
}

/// A request that the server has yet to answer.
struct Call {
    queue: usize,
    head: u16,
    reply: Buffers<'static>,
}

// SAFETY: a call's buffers are guest RAM, which stays mapped and which any thread may access as volatile bytes.
unsafe impl Send for Call {}

impl Files {
    pub fn new(server: UnixStream) -> Self {
        Self { server, unsent: VecDeque::new(), received: Vec::new(), calls: VecDeque::new() }
    }

    /// A freeze has to wait for this.
    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    fn send(&mut self, rings: &mut [Ring]) -> Result<()> {
        for (queue, ring) in rings.iter_mut().enumerate() {
            while self.flush()?
                && self.calls.len() < MAX_CALLS
                && let Some(mut chain) = ring.pop()?
            {
                let length = chain.readable.len();
                ensure!(length <= MAX_FUSE_MESSAGE, "a request has {length} bytes");
                let mut message = vec![0; size_of::<u32>() + length];
                let (header, body) = message.split_at_mut(size_of::<u32>());
                header.copy_from_slice(&(length as u32).to_le_bytes());
                chain.readable.copy_to(body);
                self.unsent = message.into();
                self.calls.push_back(Call { queue, head: chain.head, reply: chain.writable });
            }
        }
        Ok(())
    }

    /// Says whether the socket has taken everything.
    fn flush(&mut self) -> Result<bool> {
        while !self.unsent.is_empty() {
            match self.server.write(self.unsent.as_slices().0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                sent => drop(self.unsent.drain(..sent?)),
            }
        }
        Ok(true)
    }

    fn receive(&mut self, rings: &mut [Ring]) -> Result<()> {
        let most = self.calls.len() * (size_of::<u32>() + MAX_FUSE_MESSAGE);
        match (&self.server).take(most.saturating_sub(self.received.len()) as u64).read_to_end(&mut self.received) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
        let mut rest = &*self.received;
        while let Some(reply) = split_frame(&mut rest, MAX_FUSE_MESSAGE)?
            && let Some(mut call) = self.calls.pop_front()
        {
            rings[call.queue].complete(&[(call.head, call.reply.put(reply))])?;
        }
        self.received.drain(..self.received.len() - rest.len());
        Ok(())
    }
}

impl Device for Files {
    fn describe(&self) -> Description {
        // One queue for requests that have no answer, and one for the rest.
        Description { kind: VIRTIO_ID_FS, features: &[], queues: 2, busy: false }
    }

    fn config(&self) -> Vec<u8> {
        let tag = SHARES_TAG.bytes().chain(std::iter::repeat(0)).take(TAG_BYTES);
        tag.chain(1u32.to_le_bytes()).collect()
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.server.as_fd())
    }

    fn process(&mut self, rings: &mut [Ring], cause: Cause) -> Result<()> {
        if cause == Cause::Host {
            self.receive(rings)?;
        }
        self.send(rings)
    }
}
