//! What the shim asks of the server's process, over the channel on its standard input.

use serde::{Deserialize, Serialize};
use tiffin_proto::Fd;

/// Each call brings its own channel for the answer, so one that is given up on disturbs no other.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub request: Request,
    pub answer: Fd,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first request, and only the first.
    Start {
        socket: Fd,
        inherited: Option<Fd>,
    },
    /// `root` is the top of a mount of its own. With `read_only`, writable mounts below it are not written to either.
    Share {
        name: String,
        root: Fd,
        read_only: bool,
    },
    Save {
        file: Fd,
    },
}
