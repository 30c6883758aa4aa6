//! The connection to the host.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};
use nix::unistd::{read, write};
use serde::de::IgnoredAny;
use tiffin_proto::guest::{Answer, Event, Frame, MAX_EVENT, MAX_REQUEST, Request, VSOCK_PORT, split_frame};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
const MAX_ERROR_BYTES: usize = 4096;

pub struct Host {
    listener: OwnedFd,
    stream: Option<OwnedFd>,
    inbox: Vec<u8>,
    /// Bounded by the host's requests and by the credit that it gives.
    outbox: Vec<u8>,
}

impl Host {
    pub fn listen() -> Result<Self> {
        let listener = socket::socket(AddressFamily::Vsock, SockType::Stream, FLAGS, None)?;
        socket::bind(listener.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, VSOCK_PORT))
            .context("cannot listen on vsock")?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        Ok(Self { listener, stream: None, inbox: Vec::new(), outbox: Vec::new() })
    }

    /// The listener, and the connection.
    pub fn interests(&self) -> (PollFd<'_>, Option<PollFd<'_>>) {
        let events = if self.outbox.is_empty() { PollFlags::POLLIN } else { PollFlags::POLLIN | PollFlags::POLLOUT };
        let stream = self.stream.as_ref().map(|stream| PollFd::new(stream.as_fd(), events));
        (PollFd::new(self.listener.as_fd(), PollFlags::POLLIN), stream)
    }

    /// Takes a new connection in place of the present one.
    pub fn accept(&mut self) -> io::Result<()> {
        let stream = socket::accept4(self.listener.as_raw_fd(), FLAGS)?;
        self.disconnect();
        // SAFETY: `accept4` has just opened the descriptor, and nothing else owns it.
        self.stream = Some(unsafe { OwnedFd::from_raw_fd(stream) });
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.stream = None;
        self.inbox.clear();
        self.outbox.clear();
    }

    /// The requests that have arrived whole. An error means that the connection is over.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Vec<Frame<io::Result<Request>>>> {
        let Some(stream) = &self.stream else { return Ok(Vec::new()) };
        match read(stream, buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(Errno::EAGAIN) => {}
            length => self.inbox.extend(&buffer[..length?]),
        }
        let (mut rest, mut requests) = (&self.inbox[..], Vec::new());
        while let Some(frame) = split_frame(&mut rest, MAX_REQUEST)? {
            requests.push(match Frame::decode(frame) {
                Ok(Frame { id, body }) => Frame { id, body: Ok(body) },
                // A newer host may ask for what this agent has never heard of.
                Err(error) => Frame { id: Frame::<IgnoredAny>::decode(frame)?.id, body: Err(error) },
            });
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        if self.inbox.is_empty() {
            self.inbox.shrink_to(MAX_EVENT);
        }
        Ok(requests)
    }

    pub fn send(&mut self, id: u64, body: Event) {
        if let Err(error) = (Frame { id, body }).encode(&mut self.outbox, MAX_EVENT) {
            self.answer(id, Err(error.into()));
        }
    }

    pub fn answer(&mut self, id: u64, result: Result<Answer>) {
        let sentence = |error| {
            let mut sentence = format!("{error:#}");
            sentence.truncate(sentence.floor_char_boundary(MAX_ERROR_BYTES));
            sentence
        };
        self.send(id, Event::Done(result.map_err(sentence)));
    }

    /// Writes what fits. An error means that the connection is over.
    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(stream) = self.stream.as_ref().filter(|_| !self.outbox.is_empty()) {
            match write(stream, &self.outbox) {
                Err(Errno::EAGAIN) => {}
                length => drop(self.outbox.drain(..length?)),
            }
        }
        Ok(())
    }
}
