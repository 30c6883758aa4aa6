//! Whole messages, with descriptors, between two processes on one node.
//!
//! A request is answered by one [`Reply`]. [`send`] and [`receive`] block; [`Channel`] is their async form.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    UnixCredentials, sockopt,
};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Fd, fd};

/// Below the kernel's default socket buffer, which a message has to fit.
const MAX_MESSAGE: usize = 192 << 10;
/// The kernel's own limit for one message.
const MAX_FDS: usize = 253;

/// The answer to a request. The error is a sentence for a user.
pub type Reply<T> = Result<T, String>;

pub fn send(socket: BorrowedFd, message: &impl Serialize) -> io::Result<()> {
    let (bytes, fds) = fd::encode(message)?;
    if bytes.len() > MAX_MESSAGE {
        return Err(io::Error::other(format!("a message of {} bytes is over the limit of {MAX_MESSAGE}", bytes.len())));
    }
    let rights = [ControlMessage::ScmRights(&fds)];
    socket::sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Fails with `UnexpectedEof` once the peer has gone.
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd) -> io::Result<T> {
    receive_with_sender(socket).map(|(message, _)| message)
}

fn receive_with_sender<T: DeserializeOwned>(socket: BorrowedFd) -> io::Result<(T, Option<Pid>)> {
    let length = socket::recv(socket.as_raw_fd(), &mut [], MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC)?;
    if length == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side has gone"));
    }
    // A longer message is cut short, and then fails to decode.
    let mut bytes = vec![0; length.min(MAX_MESSAGE)];
    let mut control = nix::cmsg_space!([RawFd; MAX_FDS], UnixCredentials);
    let mut slices = [IoSliceMut::new(&mut bytes)];
    let received =
        socket::recvmsg::<()>(socket.as_raw_fd(), &mut slices, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let (mut fds, mut sender) = (Vec::new(), None);
    for message in received.cmsgs()? {
        match message {
            ControlMessageOwned::ScmRights(new) => {
                // SAFETY: the kernel has just opened these descriptors for this process, and nothing else has seen them.
                fds.extend(new.iter().map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(Pid::from_raw(credentials.pid())),
            _ => {}
        }
    }
    Ok((fd::decode(&bytes, fds)?, sender))
}

fn new_socket() -> nix::Result<OwnedFd> {
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)
}

/// Registers a descriptor with the runtime.
pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

#[derive(Debug)]
pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        fcntl(&socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        watch(socket).map(Self)
    }

    /// A channel, and its far end to hand to another process.
    pub fn pair() -> io::Result<(Self, Fd)> {
        let (near, far) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        socket::setsockopt(&near, sockopt::PassCred, &true)?;
        Ok((Self::new(near)?, Fd::new(far)))
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        watch(socket).map(Self)
    }

    pub fn into_fd(self) -> Fd {
        Fd::new(self.0.into_inner())
    }

    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| send(socket.as_fd(), message)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket.as_fd())).await
    }

    /// Also gives the sending process, as the kernel vouches for it. For the near end of a [`Channel::pair`].
    pub async fn receive_with_sender<T: DeserializeOwned>(&self) -> io::Result<(T, Pid)> {
        let (message, sender) = self.0.async_io(Interest::READABLE, |fd| receive_with_sender(fd.as_fd())).await?;
        Ok((message, sender.ok_or_else(|| io::Error::other("the message came without its sender"))?))
    }

    /// Sends a request and awaits its [`Reply`]. A cancelled call leaves the channel out of step.
    pub async fn call<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> io::Result<T> {
        self.send(request).await?;
        self.receive::<Reply<T>>().await?.map_err(io::Error::other)
    }
}

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    /// Replaces a socket that an earlier process left at `path`. Guard it by the directory's mode.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        let _ = std::fs::remove_file(path);
        socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&socket, Backlog::MAXCONN)?;
        watch(socket).map(Self)
    }

    pub async fn accept(&self) -> io::Result<Channel> {
        let accept = |socket: &OwnedFd| Ok(socket::accept4(socket.as_raw_fd(), SockFlag::SOCK_CLOEXEC)?);
        let fd = self.0.async_io(Interest::READABLE, accept).await?;
        // SAFETY: `accept4` has just opened this descriptor, and nothing else has seen it.
        Channel::new(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{PipeWriter, Read, Write};

    use super::*;

    #[tokio::test]
    async fn a_descriptor_arrives_with_its_message_and_sender() {
        let (near, far) = Channel::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        send(far.as_fd(), &("pipe", Fd::new(writer))).unwrap();
        let ((name, fd), sender): ((String, Fd), _) = near.receive_with_sender().await.unwrap();
        fd.into_inner::<PipeWriter>().unwrap().write_all(name.as_bytes()).unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!((text.as_str(), sender), ("pipe", Pid::this()));
    }

    #[tokio::test]
    async fn a_missing_descriptor_or_peer_is_an_error() {
        let (near, far) = Channel::pair().unwrap();
        send(far.as_fd(), &0).unwrap();
        drop(far);
        assert!(near.receive::<Fd>().await.unwrap_err().to_string().contains("did not arrive"));
        assert_eq!(near.receive::<()>().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn damaged_messages_never_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (good, _) = fd::encode(&Reply::Ok(crate::monitor::Size { vcpus: 2, memory: 1 << 30 })).unwrap();
        let refused = (0..2000).filter(|_| {
            let mut bytes = good.clone();
            bytes[rng.usize(..good.len())] = rng.u8(..);
            fd::decode::<Reply<crate::monitor::Size>>(&bytes, Vec::new()).is_err()
        });
        assert!(refused.count() > 1000);
    }
}
