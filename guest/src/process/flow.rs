//! Input and output between the host and a process or a connection, within the credit that each side gives.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::write;
use tiffin_proto::guest::{Control, Event, MAX_CHUNK, Output, WINDOW, cost};

use super::stdio::{Source, Stdio};
use crate::host::Host;

pub struct Flow {
    pub stdio: Stdio,
    /// Without one the output is discarded, so that a writer neither blocks nor dies.
    session: Option<Session>,
}

/// The host's interest in a flow.
struct Session {
    id: u64,
    output_credit: usize,
    /// Chunks of input, with how much of the first has been written.
    input: VecDeque<Vec<u8>>,
    written: usize,
    input_closed: bool,
    /// The cost of input that has been written and not yet credited.
    consumed: usize,
}

impl Session {
    fn new(id: u64) -> Self {
        Self { id, output_credit: WINDOW, input: VecDeque::new(), written: 0, input_closed: false, consumed: 0 }
    }
}

impl Flow {
    pub fn new(id: u64, stdio: Stdio) -> Self {
        Self { stdio, session: Some(Session::new(id)) }
    }

    /// What the host calls it, while the host listens.
    pub fn id(&self) -> Option<u64> {
        self.session.as_ref().map(|session| session.id)
    }

    /// Starts afresh, without what has been written so far.
    pub fn attach(&mut self, id: u64, buffer: &mut [u8]) {
        self.stdio.outputs.iter_mut().flatten().for_each(|source| source.discard(buffer));
        self.session = Some(Session::new(id));
    }

    pub fn detach(&mut self) {
        self.session = None;
    }

    pub fn has_output(&self) -> bool {
        self.stdio.outputs.iter().any(Option::is_some)
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let outputs = self.stdio.outputs.iter().flatten().filter(|_| self.may_read());
        let has_input = self.session.as_ref().is_some_and(|session| !session.input.is_empty());
        let input = self.stdio.input.iter().filter(move |_| has_input);
        let readable = outputs.map(|source| PollFd::new(source.fd.as_fd(), PollFlags::POLLIN));
        readable.chain(input.map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLOUT)))
    }

    pub fn pump(&mut self, ready: &[RawFd], buffer: &mut [u8], host: &mut Host) {
        let is_ready = |fd: &OwnedFd| ready.contains(&fd.as_raw_fd());
        if self.stdio.input.as_ref().is_some_and(is_ready) {
            self.feed(host);
        }
        for index in 0..self.stdio.outputs.len() {
            if self.may_read() && self.stdio.outputs[index].as_ref().is_some_and(|source| is_ready(&source.fd)) {
                self.forward(index, buffer, host);
            }
        }
    }

    /// Sends what the outputs held when this was first asked, and says whether all of that has gone.
    pub fn drain(&mut self, buffer: &mut [u8], host: &mut Host) -> bool {
        for index in 0..self.stdio.outputs.len() {
            while self.stdio.outputs[index].as_mut().is_some_and(Source::has_backlog) {
                if !self.may_read() {
                    return false;
                }
                self.forward(index, buffer, host);
            }
        }
        true
    }

    pub fn control(&mut self, control: Control) {
        let Some(session) = &mut self.session else { return };
        match control {
            Control::Stdin(chunk) => session.input.push_back(chunk),
            Control::CloseStdin => {
                session.input_closed = true;
                self.stdio.input.take_if(|_| session.input.is_empty());
            }
            Control::Credit(credit) => session.output_credit += credit,
            Control::Resize { rows, columns } => self.stdio.resize(rows, columns),
            Control::Signal(_) | Control::KillGroup => {}
            Control::Detach => (self.session, self.stdio.input) = (None, None),
        }
    }

    fn may_read(&self) -> bool {
        self.session.as_ref().is_none_or(|session| session.output_credit >= MAX_CHUNK + cost(&[]))
    }

    fn forward(&mut self, index: usize, buffer: &mut [u8], host: &mut Host) {
        let Some(chunk) = self.stdio.outputs[index].as_mut().and_then(|source| source.read(buffer)) else {
            self.stdio.outputs[index] = None;
            return;
        };
        if let Some(session) = self.session.as_mut().filter(|_| !chunk.is_empty()) {
            session.output_credit -= cost(chunk);
            host.send(session.id, Event::Output([Output::Stdout, Output::Stderr][index](chunk.to_vec())));
        }
    }

    fn feed(&mut self, host: &mut Host) {
        let (Some(session), Some(input)) = (&mut self.session, &self.stdio.input) else { return };
        while let Some(chunk) = session.input.front() {
            match write(input, &chunk[session.written..]) {
                Ok(length) => session.written += length,
                Err(Errno::EAGAIN) => break,
                // Nobody reads it any more.
                Err(_) => session.written = chunk.len(),
            }
            if session.written == chunk.len() {
                session.consumed += cost(chunk);
                session.written = 0;
                session.input.pop_front();
            }
        }
        if session.consumed >= WINDOW / 2 {
            host.send(session.id, Event::Credit(mem::take(&mut session.consumed)));
        }
        self.stdio.input.take_if(|_| session.input_closed && session.input.is_empty());
    }
}
