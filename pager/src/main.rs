//! Serves one snapshot's parts as read-only files, so that a guest runs before most of it has been read.
//!
//! Its standard input is the snapshot's pinned directory, and its standard output a mounted `/dev/fuse`. The kernel
//! caches and shares the pages, and ends the connection, and so this process, when the last file is closed. Damage
//! ends it too. Reads then fail, and so do the monitors, which watch it.

mod parts;

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::AsFd;

use anyhow::Result;
use fuse_backend_rs::abi::fuse_abi::{InHeader, OutHeader};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use tiffin_store::Reader;
use vm_memory::ByteValued;

use crate::parts::{Parts, decode};

const REST_AFTER_MS: u16 = 3000;
/// Above the least that the kernel accepts.
const MAX_REQUEST: usize = 16 << 10;

fn main() -> Result<()> {
    // It is small, and each pod that was restored from the snapshot would go with it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    let mut parts = Parts::new(Reader::open(io::stdin().as_fd().try_clone_to_owned()?.into())?);
    let (device, mut request) = (File::from(io::stdout().as_fd().try_clone_to_owned()?), vec![0; MAX_REQUEST]);
    loop {
        if poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], REST_AFTER_MS) == Ok(0) {
            parts.rest();
        }
        let length = match nix::unistd::read(&device, &mut request) {
            Err(Errno::ENODEV | Errno::ECONNABORTED) => return Ok(()),
            Err(Errno::EINTR | Errno::ENOENT) => continue,
            length => length?,
        };
        let header: InHeader = decode(&request[..length])?;
        let Some(answer) = parts.answer(&header, &request[size_of::<InHeader>()..length])? else { continue };
        let (error, body) = answer.map_or_else(|errno| (-(errno as i32), &[][..]), |body| (0, body));
        let head = OutHeader { len: (size_of::<OutHeader>() + body.len()) as u32, error, unique: header.unique };
        // It fails if the asker has been killed.
        let _ = (&device).write_vectored(&[IoSlice::new(head.as_slice()), IoSlice::new(body)]);
    }
}
