//! The stream to the monitor. It never blocks, so a monitor that stops halfway cannot keep the shim waiting.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{setsockopt, sockopt};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, read, write};
use tiffin_proto::monitor::MAX_FUSE_MESSAGE;

const PREFIX: usize = size_of::<u32>();
/// Small replies to pipelined requests are gathered up to this size.
const BATCH: usize = 64 << 10;

pub struct Wire {
    socket: UnixStream,
    input: Box<[u8]>,
    unanswered: Range<usize>,
    output: Vec<u8>,
    sent: usize,
}

impl Wire {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // The longest reply then goes in one write. Without the right to this, the server is only slower.
        let _ = setsockopt(&socket, sockopt::SndBufForce, &MAX_FUSE_MESSAGE);
        Ok(Self {
            socket,
            input: vec![0; PREFIX + MAX_FUSE_MESSAGE].into(),
            unanswered: 0..0,
            output: Vec::new(),
            sent: 0,
        })
    }

    /// Nothing more is read until all that has been read is answered.
    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.has_work() { PollFlags::OUT } else { PollFlags::IN })
    }

    /// Does one batch of work. `answer` appends the reply to a request.
    pub fn advance(&mut self, mut answer: impl FnMut(&[u8], &mut Vec<u8>)) -> io::Result<()> {
        if !self.has_work() {
            self.receive()?;
        }
        while self.output.len() < BATCH
            && let Some(request) = self.next_request()
        {
            self.unanswered.start = request.end;
            let start = self.output.len() + PREFIX;
            self.output.resize(start, 0);
            answer(&self.input[request], &mut self.output);
            let length = (self.output.len() - start) as u32;
            self.output[start - PREFIX..start].copy_from_slice(&length.to_le_bytes());
        }
        if self.next_length().is_some_and(|length| length > MAX_FUSE_MESSAGE) {
            return Err(io::Error::other(format!("a request is over the limit of {MAX_FUSE_MESSAGE} bytes")));
        }
        self.send()
    }

    fn has_work(&self) -> bool {
        !self.output.is_empty() || self.next_request().is_some()
    }

    fn next_length(&self) -> Option<usize> {
        Some(u32::from_le_bytes(*self.input[self.unanswered.clone()].first_chunk()?) as usize)
    }

    fn next_request(&self) -> Option<Range<usize>> {
        let start = self.unanswered.start + PREFIX;
        Some(start..start + self.next_length()?).filter(|request| request.end <= self.unanswered.end)
    }

    fn receive(&mut self) -> io::Result<()> {
        if self.unanswered.start > 0 {
            self.input.copy_within(self.unanswered.clone(), 0);
            self.unanswered = 0..self.unanswered.len();
        }
        match read(&self.socket, &mut self.input[self.unanswered.end..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN) => {}
            received => self.unanswered.end += received?,
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        match write(&self.socket, &self.output[self.sent..]) {
            Err(Errno::AGAIN) => {}
            sent => self.sent += sent?,
        }
        if self.sent == self.output.len() {
            self.output.clear();
            self.sent = 0;
        }
        Ok(())
    }
}
