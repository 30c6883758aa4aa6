//! The event loop, and what each request means.

use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tiffin_proto::guest::{Answer, Frame, MAX_CHUNK, Request, VERSION};

use crate::host::Host;
use crate::identity::{self, Machine};
use crate::pod::Pod;
use crate::{clock, hotplug};

pub struct Agent {
    machine: Machine,
    pod: Pod,
    child_exits: SignalFd,
    host: Host,
    buffer: Box<[u8]>,
}

enum Wake {
    Caller,
    Host,
    Memory,
    ChildExit,
    Stdio,
}

/// What `poll` found.
#[derive(Default)]
struct Ready {
    caller: bool,
    host: bool,
    memory: bool,
    child_exits: bool,
    stdio: Vec<RawFd>,
}

impl Agent {
    pub fn new() -> Result<Self> {
        let signals = SigSet::from(Signal::SIGCHLD);
        signals.thread_block()?;
        Ok(Self {
            machine: Machine::prepare()?,
            pod: Pod::prepare()?,
            child_exits: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            // Last, since the host takes a listening guest to be ready.
            host: Host::listen()?,
            buffer: vec![0; MAX_CHUNK].into(),
        })
    }

    pub fn serve(mut self) -> Result<Infallible> {
        loop {
            let ready = self.wait()?;
            if ready.memory {
                self.pod.relieve_memory()?;
            }
            if ready.child_exits {
                self.child_exits.read_signal()?;
                self.pod.reap();
            }
            self.pod.processes.pump(&ready.stdio, &mut self.buffer, &mut self.host);
            let replaced = ready.caller && self.host.accept().is_ok();
            if replaced {
                self.pod.processes.detach_all();
            }
            if self.converse(ready.host || replaced).is_err() {
                self.host.disconnect();
                self.pod.processes.detach_all();
            }
        }
    }

    fn wait(&self) -> Result<Ready> {
        let (caller, host) = self.host.interests();
        let mut fds = vec![(Wake::Caller, caller)];
        fds.extend(host.map(|fd| (Wake::Host, fd)));
        let mut timeout = PollTimeout::NONE;
        // What the pipes hold at a freeze stays there, for the source alone to send.
        if !self.pod.is_stopped() {
            let alarm;
            (alarm, timeout) = self.pod.memory_alarm.interest();
            fds.extend(alarm.map(|fd| (Wake::Memory, fd)));
            fds.push((Wake::ChildExit, PollFd::new(self.child_exits.as_fd(), PollFlags::POLLIN)));
            fds.extend(self.pod.processes.interests().map(|fd| (Wake::Stdio, fd)));
        }
        let (causes, mut fds): (Vec<_>, Vec<_>) = fds.into_iter().unzip();
        // No signal has a handler, so nothing interrupts this.
        poll(&mut fds, timeout)?;
        let mut ready = Ready::default();
        for (cause, fd) in causes.into_iter().zip(fds).filter(|(_, fd)| fd.any() != Some(false)) {
            match cause {
                Wake::Caller => ready.caller = true,
                Wake::Host => ready.host = true,
                Wake::Memory => ready.memory = true,
                Wake::ChildExit => ready.child_exits = true,
                Wake::Stdio => ready.stdio.push(fd.as_fd().as_raw_fd()),
            }
        }
        Ok(ready)
    }

    /// Fails when the connection is over.
    fn converse(&mut self, readable: bool) -> Result<()> {
        if readable {
            for Frame { id, body } in self.host.receive(&mut self.buffer)? {
                let request = body.context("the guest's agent does not understand the request");
                if let Some(result) = request.and_then(|request| self.handle(id, request)).transpose() {
                    self.host.answer(id, result);
                }
            }
        }
        if !self.pod.is_stopped() {
            self.pod.processes.finish(&mut self.buffer, &mut self.host);
        }
        Ok(self.host.flush()?)
    }

    /// Gives no answer if there is none, or if a process will give it.
    fn handle(&mut self, id: u64, request: Request) -> Result<Option<Answer>> {
        let pod = &mut self.pod;
        match request {
            Request::Ping => return Ok(Some(Answer::Version(VERSION))),
            Request::StopWorkload => pod.stop()?,
            Request::ResumeWorkload => pod.resume()?,
            Request::BecomePod { identity, entropy, now } => {
                clock::set(now)?;
                pod.hold_containers()?;
                self.machine.assume(identity, &entropy)?;
                return Ok(Some(Answer::Version(VERSION)));
            }
            Request::SetClock(now) => clock::set(now)?,
            Request::SlewClock(microseconds) => clock::slew(microseconds)?,
            Request::SetSysctls(sysctls) => {
                sysctls.iter().try_for_each(|(name, value)| identity::set_sysctl(name, value))?
            }
            Request::LimitProcesses(limit) => pod.limit_processes(limit)?,
            Request::Grow { memory, vcpus } => hotplug::grow(memory, vcpus)?,
            Request::AddVolume(place) => return pod.storage.add_volume(place).map(Some),
            Request::Create { container, layers } => pod.create(*container, &layers)?,
            Request::Adopt(container) => pod.adopt(*container)?,
            Request::Start { container, stdin } => {
                return pod.start(id, &container, stdin, &mut self.buffer, &mut self.host).map(|()| None);
            }
            Request::Exec { container, command, stdin } => {
                return pod.exec(id, &container, command, stdin).map(|()| None);
            }
            Request::Connect { port } => return pod.processes.connect(id, port).map(|()| None),
            Request::Kill { container, signal, all } => pod.container(&container)?.kill(signal, all)?,
            Request::Delete { container } => pod.delete(&container)?,
            Request::SetResources { container, resources } => pod.container(&container)?.cgroup.limit(&resources)?,
            Request::ReadCgroup { container, files } => {
                return Ok(Some(Answer::Files(pod.container(&container)?.cgroup.read_all(files))));
            }
            Request::UpdateMirror { container, destination, node } => {
                pod.container(&container)?.volumes.update_mirror(&destination, &node)?
            }
            Request::ReadMirror { container, destination } => {
                return Ok(Some(Answer::Bytes(pod.container(&container)?.volumes.read_mirror(&destination)?)));
            }
            Request::Control(control) => {
                pod.processes.control(id, control);
                return Ok(None);
            }
        }
        Ok(Some(Answer::Nothing))
    }
}
