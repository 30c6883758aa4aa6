//! The file system that the guest mounts.
//!
//! The guest names a file by a node id. A [`Node`](nodes::Node) holds a path within a share and the file's identity,
//! never a descriptor. When the path no longer leads to that file the answer is `ESTALE`, upon which the guest's
//! kernel looks the name up again and repeats the call.

mod attributes;
mod caller;
mod contents;
mod handles;
mod host;
mod message;
mod names;
mod nodes;
mod shares;
mod state;

use std::collections::VecDeque;

use fuse_backend_rs::abi::fuse_abi::{
    FsOptions, InitIn, InitOut, KERNEL_MINOR_VERSION, KERNEL_VERSION, Opcode, OutHeader,
};
use rustix::io::{Errno, Result};
use vm_memory::ByteValued;

use self::Effect::{Changes, Reads, Unanswered};
use self::caller::{Caller, User};
use self::handles::Handles;
use self::message::{MAX_DATA, Reply, Request};
use self::nodes::Nodes;
use self::shares::Share;

const MAX_RETRYING: usize = 256;

pub struct FileSystem {
    shares: Vec<Share>,
    nodes: Nodes,
    handles: Handles,
    caller: Caller,
    /// The guest's threads that were last told `ESTALE`. Its kernel repeats a call only once.
    retrying: VecDeque<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// Changes the request's node, so a read-only share refuses it.
    Changes,
    Unanswered,
}

type Operation = fn(&mut FileSystem, &mut Request, &mut Reply) -> Result<()>;

/// Any other is answered with `ENOSYS`, after which the guest does without: it keeps locks to itself, for one.
const OPERATIONS: &[(Opcode, Effect, Operation)] = &[
    (Opcode::Lookup, Reads, FileSystem::look_up),
    (Opcode::Getattr, Reads, FileSystem::get_attributes),
    (Opcode::Open, Reads, FileSystem::open),
    (Opcode::Read, Reads, FileSystem::read),
    (Opcode::Write, Changes, FileSystem::write),
    (Opcode::Release, Reads, FileSystem::release),
    (Opcode::Forget, Unanswered, FileSystem::forget),
    (Opcode::BatchForget, Unanswered, FileSystem::forget_many),
    (Opcode::Opendir, Reads, FileSystem::open_directory),
    (Opcode::Readdirplus, Reads, FileSystem::list),
    (Opcode::Releasedir, Reads, FileSystem::release),
    (Opcode::Readlink, Reads, FileSystem::read_link),
    (Opcode::Create, Changes, FileSystem::create),
    (Opcode::Mkdir, Changes, FileSystem::make_directory),
    (Opcode::Mknod, Changes, FileSystem::make_node),
    (Opcode::Symlink, Changes, FileSystem::make_symlink),
    (Opcode::Link, Changes, FileSystem::link),
    (Opcode::Unlink, Changes, FileSystem::unlink),
    (Opcode::Rmdir, Changes, FileSystem::remove_directory),
    (Opcode::Rename, Changes, FileSystem::rename),
    (Opcode::Rename2, Changes, FileSystem::rename_with_flags),
    (Opcode::Setattr, Changes, FileSystem::set_attributes),
    (Opcode::Getxattr, Reads, FileSystem::get_xattr),
    (Opcode::Listxattr, Reads, FileSystem::list_xattrs),
    (Opcode::Setxattr, Changes, FileSystem::set_xattr),
    (Opcode::Removexattr, Changes, FileSystem::remove_xattr),
    (Opcode::Statfs, Reads, FileSystem::measure),
    (Opcode::Flush, Reads, FileSystem::flush),
    (Opcode::Fsync, Reads, FileSystem::sync),
    (Opcode::Fsyncdir, Reads, FileSystem::sync),
    (Opcode::Fallocate, Changes, FileSystem::allocate),
    (Opcode::Lseek, Reads, FileSystem::seek),
    (Opcode::CopyFileRange, Reads, FileSystem::copy),
    (Opcode::Init, Reads, FileSystem::negotiate),
    (Opcode::Destroy, Reads, |_, _, _| Ok(())),
    (Opcode::Interrupt, Unanswered, |_, _, _| Ok(())),
];

impl FileSystem {
    pub fn new(open_files: usize) -> Self {
        let (nodes, caller, retrying) = Default::default();
        Self { shares: Vec::new(), nodes, handles: Handles::new(open_files), caller, retrying }
    }

    /// Appends the reply to `output`, if the request has one.
    pub fn answer(&mut self, request: &[u8], output: &mut Vec<u8>) {
        let Ok(mut request) = Request::parse(request) else { return };
        let header = request.header;
        let known = OPERATIONS.iter().find(|(opcode, ..)| *opcode as u32 == header.opcode);
        if let Some((_, Unanswered, operation)) = known {
            let _ = operation(self, &mut request, &mut Reply::new(output));
            return;
        }
        self.make_room_for_nodes();
        let start = output.len();
        let body = start + size_of::<OutHeader>();
        output.resize(body, 0);
        let result = known.ok_or(Errno::NOSYS).and_then(|&(_, effect, operation)| {
            self.caller.act_as(User { uid: header.uid, gid: header.gid });
            if effect == Changes {
                self.prepare_change(header.nodeid)?;
            }
            operation(self, &mut request, &mut Reply::new(output))
        });
        if result.is_err() {
            output.truncate(body);
        }
        if result == Err(Errno::STALE) {
            self.retrying.truncate(MAX_RETRYING - 1);
            self.retrying.push_front(header.pid);
        }
        let error = result.map_or_else(|errno| -errno.raw_os_error(), |()| 0);
        let header = OutHeader { len: (output.len() - start) as u32, error, unique: header.unique };
        output[start..body].copy_from_slice(header.as_slice());
    }

    /// Nothing depends on the outcome, so a clone's server needs no record of it.
    fn negotiate(&mut self, request: &mut Request, reply: &mut Reply) -> Result<()> {
        let InitIn { major, max_readahead, flags, .. } = request.take()?;
        if major != KERNEL_VERSION {
            return Err(Errno::PROTO);
        }
        let concurrent = FsOptions::ASYNC_READ | FsOptions::ASYNC_DIO | FsOptions::PARALLEL_DIROPS;
        let large = FsOptions::BIG_WRITES | FsOptions::MAX_PAGES;
        let fewer_trips = FsOptions::DO_READDIRPLUS | FsOptions::ATOMIC_O_TRUNC | FsOptions::HANDLE_KILLPRIV_V2;
        reply.put(InitOut {
            major,
            minor: KERNEL_MINOR_VERSION,
            max_readahead,
            flags: flags & (concurrent | large | fewer_trips | FsOptions::AUTO_INVAL_DATA).bits() as u32,
            max_write: MAX_DATA as u32,
            max_pages: (MAX_DATA >> 12) as u16,
            time_gran: 1,
            ..Default::default()
        })
    }
}
