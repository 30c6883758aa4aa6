//! The protocol between the host and the guest's agent, on one vsock stream that the host opens.
//! A newer connection replaces the older one.
//!
//! Each [`Frame`] follows its length, a little-endian `u32`. The host gives every [`Request`] an id,
//! and the agent's [`Event`]s repeat it. Requests are handled in order, so they can be pipelined.
//! The id of a `Start` or an `Exec` goes on to name the process:
//!
//! ```text
//! host:  Exec ─────────── Control(Stdin | Credit | ...)*
//! agent:       Done ───── (Stdout | Stderr | Credit)* ───── Exit
//! ```

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

pub use oci_spec::runtime as oci;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const VSOCK_PORT: u32 = 1024;
/// The name by which the guest mounts the host's file server.
pub const SHARES_TAG: &str = "shares";
/// Agents live on in frozen states, so this changes only if a host can no longer drive an older one.
pub const VERSION: u32 = 1;

/// Requests are large when they carry volumes.
pub const MAX_REQUEST: usize = 32 << 20;
pub const MAX_EVENT: usize = 256 << 10;
/// The most stdio in one frame.
pub const MAX_CHUNK: usize = 64 << 10;
/// The credit that a process starts with, once for its input and once for its output.
pub const WINDOW: usize = 512 << 10;

/// The credit that a chunk of stdio takes. The overhead bounds how many tiny chunks can be queued.
pub fn cost(chunk: &[u8]) -> usize {
    chunk.len() + 64
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame<T> {
    pub id: u64,
    pub body: T,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by `Version`.
    Ping,
    /// Answered once every container stands still. The agent is then silent until the next request.
    StopWorkload,
    ResumeWorkload,
    /// The thaw barrier, answered by `Version`. Each inherited container is held until its own `Start`.
    BecomePod {
        identity: Identity,
        #[serde(with = "serde_bytes")]
        entropy: Vec<u8>,
        now: SystemTime,
    },
    SetClock(SystemTime),
    /// Moves the wall clock by this many microseconds, gradually.
    SlewClock(i64),
    SetSysctls(BTreeMap<String, String>),
    /// For all containers together. `None` lifts the limit.
    LimitProcesses(Option<u64>),
    /// Brings these addresses of RAM online, and the first so many vCPUs.
    Grow {
        memory: Range<u64>,
        vcpus: u8,
    },
    /// Makes a block device of a slot of the volume device, and forgets what it has cached. Answered by `Device`.
    AddVolume(Layer),
    /// Prepares files and a cgroup, and runs nothing. The top layer comes first.
    Create {
        container: Box<Container>,
        layers: Vec<Layer>,
    },
    /// Gives an inherited container this pod's mounts, limits and environment for new processes.
    Adopt(Box<Container>),
    /// Runs a created container, or releases an adopted one.
    Start {
        container: String,
        stdin: bool,
    },
    Exec {
        container: String,
        command: Command,
        stdin: bool,
    },
    /// Opens a TCP connection on the guest's loopback. The id then names it as it would a process.
    /// An empty `Stdout` says that the server has stopped sending, and `Exit` that both sides have.
    Connect {
        port: u16,
    },
    /// Signals the container's first process, or all.
    Kill {
        container: String,
        signal: i32,
        all: bool,
    },
    /// Kills what still runs, held or not, and frees the name.
    Delete {
        container: String,
    },
    SetResources {
        container: String,
        resources: Box<oci::LinuxResources>,
    },
    /// Answered by `Files`, without those that do not exist.
    ReadCgroup {
        container: String,
        files: Vec<String>,
    },
    UpdateMirror {
        container: String,
        destination: PathBuf,
        node: Node,
    },
    /// Answered by `Bytes`: the end of a mirrored file.
    ReadMirror {
        container: String,
        destination: PathBuf,
    },
    /// For the process that has the frame's id. Never answered.
    Control(Control),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseStdin,
    /// Output of this cost has been consumed.
    Credit(usize),
    Resize {
        rows: u16,
        columns: u16,
    },
    Signal(i32),
    /// Kills its process group.
    KillGroup,
    /// Closes the input and discards the output from now on. The process lives on.
    Detach,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The error is a sentence for a user.
    Done(Result<Answer, String>),
    Output(Output),
    /// Input of this cost has been consumed.
    Credit(usize),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Nothing,
    Version(u32),
    Device { major: u32, minor: u32 },
    Files(BTreeMap<String, String>),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// All that a terminal shows is `Stdout`.
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Follows all that the process wrote.
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 + N after signal N.
    pub code: u8,
    /// The process failed, and the kernel has killed for lack of memory in its container.
    pub oom_killed: bool,
}

/// What makes a thawed guest one particular pod.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub network: Option<Network>,
}

/// The guest's side of a point-to-point link: both ends have `mac`, and neither uses ARP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub mac: [u8; 6],
    pub mtu: u32,
    /// Addresses with their prefix lengths.
    pub addresses: Vec<(IpAddr, u8)>,
}

/// Where an EROFS file lies on the image device, or a volume on the volume device, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub slot: u8,
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    /// The Kubernetes name, by which a clone finds it again.
    pub name: String,
    /// The agent takes `process`, `root.readonly`, `mounts` (the guest kernel's own file systems, no
    /// binds) and, of `linux`: resources, devices, seccomp, masked and read-only paths.
    pub spec: oci::Spec,
    pub mounts: Vec<Mount>,
    pub pid_namespace: PidNamespace,
    /// The slot of the disk for its writable layer. A blank guest has mounted slot 0.
    pub disk: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PidNamespace {
    #[default]
    Own,
    Pod,
    /// That of the running container with this name.
    Container(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Runs as the container's first process does, without a terminal.
    Args(Vec<String>),
    Process(Box<oci::Process>),
    /// The same as `Args` with `/bin/sh -c`. In an image without that, the line is only split into words.
    Line(String),
    /// Runs the agent's own code with the rights of the first process, so it needs no program of the image.
    Errand(Errand, PathBuf),
}

/// Each exits with 0, or with an `errno` and a sentence on its standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Errand {
    /// Prints a file.
    Read,
    /// Replaces a file, and makes the directories above it. The input is pieces, each after its length as a
    /// little-endian `u32`. Unless an empty one ends them, the file stays as it was.
    Write,
    /// Prints a directory's entries, in the JSON of the upstream SDK.
    List,
    Find,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub destination: PathBuf,
    pub source: Source,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// This container's own copy, in guest memory, of a file or a directory of the host.
    Mirror(Node),
    Scratch(Scratch),
    /// The entry of this name in the host's file server.
    Share(String),
    /// A directory on the container's disk that starts as a copy of the image's.
    ImageVolume,
}

/// A directory that the pod's containers share by name. It is made, empty, when first mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scratch {
    pub name: String,
    pub medium: Medium,
    pub access: Access,
    /// The part of it to mount; empty for the whole.
    pub sub_path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    Disk { slot: u32 },
    Memory { bytes: Option<u64> },
}

/// A tree as it lies on the host, links included. An update writes files in place, then swaps links,
/// then removes what is gone, which repeats the kubelet's atomic change of `..data`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    File(Access, #[serde(with = "serde_bytes")] Vec<u8>),
    Directory(Access, BTreeMap<String, Node>),
    Symlink(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

const HEADER: usize = size_of::<u32>();

impl<T: Serialize> Frame<T> {
    /// Appends the frame to `stream`, or leaves that as it was.
    pub fn encode(&self, stream: &mut Vec<u8>, limit: usize) -> io::Result<()> {
        let start = stream.len();
        stream.extend([0; HEADER]);
        let written = rmp_serde::encode::write_named(stream, self).map_err(io::Error::other);
        let length = stream.len() - start - HEADER;
        stream[start..][..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
        written.and_then(|()| within(length, limit)).inspect_err(|_| stream.truncate(start))
    }
}

impl<T: DeserializeOwned> Frame<T> {
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
        // Unknown fields are skipped by recursion, which must not use up the stack.
        decoder.set_max_depth(128);
        Self::deserialize(&mut decoder).map_err(io::Error::other)
    }
}

/// Takes the first frame's bytes off `stream`, if all of them are there.
pub fn split_frame<'a>(stream: &mut &'a [u8], limit: usize) -> io::Result<Option<&'a [u8]>> {
    let Some((header, rest)) = stream.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*header) as usize;
    within(length, limit)?;
    let Some((frame, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *stream = rest;
    Ok(Some(frame))
}

fn within(length: usize, limit: usize) -> io::Result<()> {
    if length > limit {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {limit}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(id: u64, length: usize) -> Frame<Event> {
        Frame { id, body: Event::Output(Output::Stdout(vec![id as u8; length])) }
    }

    #[test]
    fn frames_survive_being_cut_anywhere() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<_> = (0..200).map(|id| output(id, random.usize(..300))).collect();
        let mut stream = Vec::new();
        sent.iter().for_each(|frame| frame.encode(&mut stream, MAX_EVENT).unwrap());
        let (mut received, mut start, mut end) = (Vec::new(), 0, 0);
        while end < stream.len() {
            end = stream.len().min(end + random.usize(..500));
            let mut rest = &stream[start..end];
            while let Some(frame) = split_frame(&mut rest, MAX_EVENT).unwrap() {
                received.push(Frame::decode(frame).unwrap());
            }
            start = end - rest.len();
        }
        assert_eq!(sent, received);
    }

    #[test]
    fn an_oversized_frame_is_neither_sent_nor_awaited() {
        let mut stream = vec![7];
        assert!(output(1, MAX_EVENT).encode(&mut stream, MAX_EVENT).is_err());
        assert_eq!(stream, [7]);
        assert!(split_frame(&mut &[0xff; HEADER][..], MAX_EVENT).is_err());
    }

    #[test]
    fn deep_nesting_is_an_error() {
        let nested = [&b"\x81\xa1x"[..], &[0x91; 100_000]].concat();
        assert!(Frame::<Event>::decode(&nested).is_err());
    }

    #[test]
    fn a_runtime_spec_survives_the_trip() {
        let spec = oci::Spec::default();
        let mut stream = Vec::new();
        Frame { id: 1, body: &spec }.encode(&mut stream, MAX_REQUEST).unwrap();
        assert_eq!(Frame::<oci::Spec>::decode(&stream[HEADER..]).unwrap().body, spec);
    }
}
