//! The running lab: a native control plane and virtual nodes, in a network with no route out.

mod boot;
mod credentials;
pub mod keeper;
mod machine;
pub mod plan;
mod qmp;
mod start;
mod state;
pub mod supervisor;

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;

use self::plan::Node;
pub use self::start::{Lease, Shape};
pub use self::state::State;
use crate::process::{Run, join, tail, wait_for};
use crate::{cache, host, product, remote};

const KEEP_ALIVE_SECONDS: u32 = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Lab {
    pub state: State,
    supervisor: Pid,
    nodes: u8,
}

impl Lab {
    pub fn find() -> Result<Option<Self>> {
        host::require_root()?;
        let state = State::locate();
        state.supervisor().map(|supervisor| Ok(Self { nodes: state.node_count()?, supervisor, state })).transpose()
    }

    pub fn running() -> Result<Self> {
        Self::find()?.context("the lab is not running: start it with hack/lab up")
    }

    pub fn stop(&self) -> Result<()> {
        kill(self.supervisor, Signal::SIGKILL)?;
        wait_for("the lab's processes to end", Duration::from_secs(120), || Ok(kill(self.supervisor, None).is_err()))
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        Node::all(self.nodes)
    }

    pub fn node(&self, number: u8) -> Result<Node> {
        ensure!((1..=self.nodes).contains(&number), "there is no node {number}: the lab has {}", self.nodes);
        Ok(Node(number))
    }

    /// Does the work on a thread in the lab's network, which its sockets and children share.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let network = File::open(format!("/proc/{}/ns/net", self.supervisor)).context("the lab has ended")?;
        thread::scope(|scope| {
            join(scope.spawn(|| {
                setns(network, CloneFlags::CLONE_NEWNET).context("cannot enter the lab's network")?;
                work()
            }))
        })
    }

    /// A command with the environment that `hack/lab run` promises, to be run [`inside`](Self::inside).
    pub fn command(&self, program: impl AsRef<Path>) -> Result<Command> {
        let ours =
            [self.state.python().join("bin"), self.state.kubernetes(), self.state.agent_sandbox(), product::binaries()];
        let inherited = env::var_os("PATH").unwrap_or_default();
        let mut command = Command::new(program.as_ref());
        self.state.point_at_cluster(&mut command);
        command
            .env("PATH", env::join_paths(ours.into_iter().chain(env::split_paths(&inherited)))?)
            .env("TIFFIN_LAB", env::current_exe()?)
            .env("TIFFIN_LAB_IPV4", plan::LAB_V4)
            .env("TIFFIN_LAB_IPV6", plan::LAB_V6)
            .env("TIFFIN_LAB_REGISTRY", plan::REGISTRY)
            .env("TIFFIN_CACHE", cache::root());
        Ok(command)
    }

    /// Runs kubectl as the administrator, and returns its standard output.
    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.inside(|| self.state.kubectl().args(args).read())
    }

    /// Runs a command on a node with our own standard output and error, and returns its exit code.
    pub fn attach(&self, node: Node, argv: &[&str], stdin: impl Read + Send + 'static) -> Result<u8> {
        let (stream, token) = self.dial(node)?;
        remote::call(stream, &token, argv, stdin, &mut io::stdout(), &mut io::stderr())
    }

    /// Runs a command on a node, and returns its standard output. A failure carries both outputs.
    pub fn execute(&self, node: Node, argv: &[&str], stdin: impl Read + Send + 'static) -> Result<String> {
        let (stream, token) = self.dial(node)?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let code = remote::call(stream, &token, argv, stdin, &mut stdout, &mut stderr)?;
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(code == 0, "{argv:?} failed on {} ({code}):\n{}", node.name(), tail(&(stdout + &stderr)));
        Ok(stdout)
    }

    /// Replaces a file on a node by renaming, so that running programs keep the old one. It survives a reboot.
    pub fn put(&self, node: Node, path: &str, contents: &[u8]) -> Result<()> {
        let script = r#"install -D /dev/stdin "$0.$$" && mv "$0.$$" "$0" && sync "$0" "${0%/*}""#;
        self.execute(node, &["sh", "-c", script, path], Cursor::new(contents.to_vec())).map(drop)
    }

    /// Copies a program into every node's `/usr/local/bin`.
    pub fn push(&self, file: &Path, name: &str) -> Result<()> {
        let contents = cache::read(file)?;
        self.nodes().try_for_each(|node| self.put(node, &format!("/usr/local/bin/{name}"), &contents))
    }

    /// Imports an OCI or Docker image archive into every node.
    pub fn load(&self, archive: &Path) -> Result<()> {
        self.nodes().try_for_each(|node| {
            let file = File::open(archive).with_context(|| format!("cannot read {}", archive.display()))?;
            self.execute(node, &["ctr", "--namespace=k8s.io", "images", "import", "--local", "-"], file).map(drop)
        })
    }

    fn dial(&self, node: Node) -> Result<(TcpStream, String)> {
        let address = SocketAddr::from((node.v4(), remote::PORT));
        let stream = self.inside(|| {
            TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)
                .with_context(|| format!("cannot reach {}", node.name()))
        })?;
        // A node that has crashed closes nothing.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &KEEP_ALIVE_SECONDS)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &KEEP_ALIVE_SECONDS)?;
        Ok((stream, self.state.credentials().token(machine::SHELL_USER)?))
    }
}
