//! The file server's process. The library of this package starts it, and drives it over its standard input.

mod fs;
mod jail;
mod wire;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use tiffin_files::control::{Call, Request};
use tiffin_proto::Fd;
use tiffin_proto::channel::{self, Reply};

use crate::fs::FileSystem;
use crate::wire::Wire;

fn main() -> Result<()> {
    jail::close_stray_descriptors()?;
    let Call { request, answer } = channel::receive(io::stdin().as_fd())?;
    let started = start(request);
    reply(answer, &started);
    let (wire, file_system) = started?;
    match serve(wire, file_system) {
        Err(error) if !is_hang_up(&error) => Err(error.into()),
        _ => Ok(()),
    }
}

fn start(request: Request) -> Result<(Wire, FileSystem)> {
    let Request::Start { socket, inherited } = request else { bail!("it has not been started") };
    let wire = Wire::new(socket.into_inner()?)?;
    let open_files = jail::enter()?;
    let mut file_system = FileSystem::new(open_files);
    if let Some(state) = inherited {
        file_system.load(&state.into_inner()?)?;
    }
    Ok((wire, file_system))
}

/// One thread does everything, so a share never changes in the middle of a request.
fn serve(mut wire: Wire, mut file_system: FileSystem) -> io::Result<()> {
    let control = io::stdin();
    loop {
        let mut events = [PollFd::new(&control, PollFlags::IN), wire.interest()];
        retry_on_intr(|| poll(&mut events, None))?;
        let [called, relayed] = events.map(|event| !event.revents().is_empty());
        if called {
            let Call { request, answer } = channel::receive(control.as_fd())?;
            reply(answer, &obey(request, &mut file_system));
        }
        if relayed {
            wire.advance(|request, reply| file_system.answer(request, reply))?;
        }
    }
}

fn obey(request: Request, file_system: &mut FileSystem) -> Result<()> {
    match request {
        Request::Start { .. } => bail!("it has been started already"),
        Request::Share { name, root, read_only } => file_system.share(&name, root.into_inner()?, read_only),
        Request::Save { file } => file_system.save(file.into_inner()?),
    }
}

fn reply<T>(answer: Fd, result: &Result<T>) {
    let reply: Reply<()> = result.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    // The caller may have given up.
    let _ = channel::send(answer.as_fd(), &reply);
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}
