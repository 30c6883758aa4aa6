//! Descriptors as message fields.
//!
//! A descriptor travels beside the bytes of its message. The bytes hold its index, and serde finds
//! the list in a thread-local while a message is encoded or decoded.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

thread_local! {
    static OUTGOING: RefCell<Vec<RawFd>> = const { RefCell::new(Vec::new()) };
    static INCOMING: RefCell<Vec<Option<OwnedFd>>> = const { RefCell::new(Vec::new()) };
}

/// A descriptor that can be sent. Clones share it; the last one closes it.
#[derive(Clone, Debug)]
pub struct Fd(Arc<OwnedFd>);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(fd.into()))
    }

    /// Takes the descriptor out as a `File`, a socket or the like, duplicating it if it is shared.
    pub fn into_inner<T: From<OwnedFd>>(self) -> io::Result<T> {
        Arc::try_unwrap(self.0).or_else(|shared| shared.try_clone()).map(T::from)
    }

    /// All of a file that another process has written. Its offset is theirs too, and stays where it is.
    pub fn read_whole(self, limit: u64) -> io::Result<Vec<u8>> {
        let file: File = self.into_inner()?;
        let length = file.metadata()?.len();
        if length > limit {
            return Err(io::Error::other(format!("it has {length} bytes, over the limit of {limit}")));
        }
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = OUTGOING.with_borrow_mut(|fds| {
            fds.push(self.0.as_raw_fd());
            fds.len() - 1
        });
        index.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        let fd = INCOMING.with_borrow_mut(|fds| fds.get_mut(index).and_then(Option::take));
        fd.map(Self::new).ok_or_else(|| D::Error::custom("the message names a descriptor that did not arrive"))
    }
}

/// The returned descriptors stay open for as long as `message` lives.
pub(crate) fn encode(message: &impl Serialize) -> io::Result<(Vec<u8>, Vec<RawFd>)> {
    let bytes = rmp_serde::to_vec_named(message);
    let fds = OUTGOING.take();
    Ok((bytes.map_err(io::Error::other)?, fds))
}

/// Descriptors that the message does not name are closed.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], fds: Vec<OwnedFd>) -> io::Result<T> {
    INCOMING.set(fds.into_iter().map(Some).collect());
    let message = rmp_serde::from_slice(bytes);
    INCOMING.take();
    message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
