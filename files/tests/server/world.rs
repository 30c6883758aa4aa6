//! A mount namespace for each test, with a host directory, a server, and a relay in the place of the monitor.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;
use tiffin_files::{Options, ReadOnly, Server};
use tiffin_proto::Fd;
use tiffin_proto::monitor::MAX_FUSE_MESSAGE;
use tokio::runtime::Runtime;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tiffin-files");
const NONE: Option<&str> = None;
pub const WRITABLE: Options = Options { read_only: ReadOnly::No, follows_host_mounts: false };
pub const READ_ONLY: Options = Options { read_only: ReadOnly::All, ..WRITABLE };

pub struct World {
    pub server: Server,
    pub socket: Arc<Mutex<UnixStream>>,
    pub runtime: Runtime,
    program: PathBuf,
    root: TempDir,
}

impl World {
    /// `host/` is shared as `data`, and is not mounted.
    pub fn new() -> Self {
        Self::under("")
    }

    /// The server is started by a command such as `prlimit`.
    pub fn under(command: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("these tests need root");
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        mount(Some(root.path()), root.path(), NONE, MsFlags::MS_BIND, NONE).unwrap();
        mount(NONE, root.path(), NONE, MsFlags::MS_SHARED, NONE).unwrap();
        // Written by another process, or a child of another test could hold it open for writing.
        let start = format!("echo $$ >{:?}; exec {command} {PROGRAM:?}", root.path().join("pid"));
        let script = r#"mkdir host guest; printf '#!/bin/sh\n%s\n' "$0" >server; chmod +x server"#;
        assert!(Command::new("sh").args(["-ec", script, &start]).current_dir(&root).status().unwrap().success());

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let program = root.path().join("server");
        let (server, socket) = start_server(&runtime, &program, None).unwrap();
        let world = Self { server, socket: Arc::new(socket.into()), runtime, program, root };
        world.share("data", "host", WRITABLE).unwrap();
        world
    }

    /// Mounts the shares at `guest/`.
    pub fn mounted(self) -> Self {
        let mut device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options =
            format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", device.as_raw_fd());
        mount(Some("shares"), &self.path("guest"), Some("fuse"), MsFlags::empty(), Some(&*options)).unwrap();
        let socket = self.socket.clone();
        std::thread::spawn(move || -> io::Result<()> {
            let mut request = vec![0; MAX_FUSE_MESSAGE];
            loop {
                let length = device.read(&mut request)?;
                let reply = exchange(&socket.lock().unwrap(), &request[..length])?;
                device.write_all(&reply)?;
            }
        });
        self
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn share(&self, name: &str, source: &str, options: Options) -> Result<()> {
        self.runtime.block_on(self.server.share(name, &self.path(source), options))
    }

    pub fn save(&self) -> Fd {
        self.runtime.block_on(self.server.save()).unwrap()
    }

    /// The guest goes on with a new server, as a clone does.
    pub fn inherit(&mut self, state: Fd) -> Result<()> {
        let (server, socket) = start_server(&self.runtime, &self.program, Some(state))?;
        *self.socket.lock().unwrap() = socket;
        self.server = server;
        Ok(())
    }

    /// A file of the latest server's directory in /proc.
    pub fn of_process(&self, name: &str) -> PathBuf {
        Path::new("/proc").join(self.read("pid").trim()).join(name)
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        let output =
            Command::new("sh").args(["-ec", script]).env("LC_ALL", "C").current_dir(&self.root).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn refuses(&self, script: &str, reason: &str) {
        let outcome = self.try_sh(script);
        assert!(outcome.as_ref().is_err_and(|error| error.contains(reason)), "{script}: {outcome:?}");
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let _ = umount2(&self.path("guest"), MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
        let _ = umount2(self.root.path(), MntFlags::MNT_DETACH);
    }
}

fn start_server(runtime: &Runtime, program: &Path, inherited: Option<Fd>) -> Result<(Server, UnixStream)> {
    let (near, far) = UnixStream::pair()?;
    near.set_read_timeout(Some(Duration::from_secs(60)))?;
    Ok((runtime.block_on(Server::start(program, Fd::new(far), None, inherited))?, near))
}

pub fn frame(request: &[u8]) -> Vec<u8> {
    [&(request.len() as u32).to_le_bytes(), request].concat()
}

pub fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut reply = vec![0; u32::from_le_bytes(length) as usize];
    assert!(reply.len() <= MAX_FUSE_MESSAGE);
    socket.read_exact(&mut reply).map(|()| reply)
}

pub fn exchange(mut socket: &UnixStream, request: &[u8]) -> io::Result<Vec<u8>> {
    socket.write_all(&frame(request))?;
    receive(socket)
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(30), "waited in vain");
        std::thread::sleep(Duration::from_millis(20));
    }
}
