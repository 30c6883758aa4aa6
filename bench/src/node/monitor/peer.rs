//! A monitor that forks by a snapshot and a restore.
//!
//! It is spared what tiffin does besides: containers are not stopped for a snapshot, and a clone
//! keeps its source's identity, clock and entropy.

use std::cell::RefCell;
use std::fs::{self, File};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tempfile::TempDir;
use tiffin_bare::{CONTAINER, container, create, layers, network};
use tiffin_proto::guest::{Identity, Layer};
use tiffin_vm::agent::{Agent, Process};
use tiffin_vm::{console_tail, format_disk, read_only};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::{Monitor, Role, Vm, run_true};
use crate::node::system::{self, Temporary, poll};

/// Files in a VM's directory, where its monitor runs. Snapshots hold these paths, so they are relative.
pub const DISK: &str = "disk";
pub const API: &str = "api";
pub const IMAGE: &str = "../image";
/// These lie in huge pages, or on the node's disk. There is one source at a time.
pub const SNAPSHOT_MEMORY: &str = "../snapshot/memory";
pub const SNAPSHOT_STATE: &str = "../snapshot/state";
const CONSOLE: &str = "console";

const TRANSPARENT_HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// One process of the peer.
pub trait Engine: Sized {
    fn prepare_node() -> Result<()> {
        Ok(())
    }

    async fn boot(directory: &Path, role: Role) -> Result<(Child, Self)>;

    /// Does all that can be done before the guest's memory is dirtied.
    async fn prepare_snapshot(&mut self) -> Result<()>;

    /// Pauses, saves and resumes.
    async fn snapshot(&mut self) -> Result<()>;

    async fn restore(directory: &Path, role: Role) -> Result<(Child, Self)>;

    /// Fails while the agent does not listen.
    async fn dial(&self) -> Result<UnixStream>;
}

pub struct Peer<E> {
    layers: Vec<Layer>,
    /// Directories with a disk in each, for VMs that are about to run.
    spare: RefCell<Vec<TempDir>>,
    root: PathBuf,
    _setup: Temporary,
    _engine: PhantomData<E>,
}

pub struct PeerVm<E> {
    process: Child,
    engine: E,
    agent: Agent,
    role: Role,
    directory: TempDir,
}

impl<E: Engine> Peer<E> {
    pub async fn new(image: &str, on_disk: bool) -> Result<Self> {
        E::prepare_node()?;
        let [root, disk] = ["/dev/shm", "/var/tmp"].map(|it| format!("{it}/tiffin-bench-{}", std::process::id()));
        let snapshots = if on_disk { &disk } else { "huge" };
        let modes = fs::read_to_string(TRANSPARENT_HUGE_PAGES)?;
        let mode = modes.split(['[', ']']).nth(1).context("the node has no huge pages")?;
        let setup = Temporary::change(
            &format!(
                "mkdir -p {root}/huge {disk}; mount -t tmpfs -o huge=always tmpfs {root}/huge
                ln -s {snapshots} {root}/snapshot
                echo always >{TRANSPARENT_HUGE_PAGES}"
            ),
            &format!("echo {mode} >{TRANSPARENT_HUGE_PAGES}; umount -l {root}/huge; rm -rf {root} {disk}"),
        )?;
        let root = PathBuf::from(root);
        format_disk(&File::create_new(root.join(DISK))?).await?;
        let layers = join_layers(image, File::create_new(root.join("image"))?).await?;
        Ok(Self { layers, spare: RefCell::default(), root, _setup: setup, _engine: PhantomData })
    }

    fn copy_disk(&self, disk: &Path, count: usize) -> Result<()> {
        let copies = (0..count).map(|_| {
            let directory = tempfile::tempdir_in(&self.root)?;
            system::run(std::process::Command::new("cp").arg(disk).arg(directory.path()))?;
            Ok(directory)
        });
        self.spare.replace(copies.collect::<Result<_>>()?);
        Ok(())
    }

    async fn launch(
        &self,
        role: Role,
        launch: impl AsyncFnOnce(&Path, Role) -> Result<(Child, E)>,
    ) -> Result<PeerVm<E>> {
        let directory = self.spare.borrow_mut().pop().context("no disk was prepared")?;
        let console = File::create_new(directory.path().join(CONSOLE))?;
        if role == Role::Worker {
            network::add_tap()?;
        }
        let launched = async {
            let (mut process, engine) = launch(directory.path(), role).await?;
            anyhow::Ok((connect(&mut process, &engine).await?, process, engine))
        };
        let (agent, process, engine) =
            launched.await.with_context(|| format!("its output ends with {}", console_tail(&console)))?;
        Ok(PeerVm { process, engine, agent, role, directory })
    }

    async fn thaw_one(&self, role: Role) -> Result<PeerVm<E>> {
        let vm = self.launch(role, E::restore).await?;
        run_true(&vm.agent).await.map(|()| vm)
    }
}

impl<E: Engine> Monitor for Peer<E> {
    type Vm = PeerVm<E>;
    type Frozen = Role;
    type Saved = Role;

    async fn prepare_starts(&self, count: usize) -> Result<()> {
        self.copy_disk(&self.root.join(DISK), count)
    }

    async fn start(&self, args: &[&str], role: Role) -> Result<(Self::Vm, Process)> {
        let vm = self.launch(role, E::boot).await?;
        if role == Role::Worker {
            vm.agent.become_pod(Identity { hostname: "source".into(), network: Some(network::guest()) }).await?;
        }
        let main = create(&vm.agent, container(args)?, self.layers.clone(), true).await?;
        Ok((vm, main))
    }

    /// The source has synced its disk, and writes no more to it.
    async fn prepare_forks(&self, source: &mut Self::Vm, clones: usize) -> Result<()> {
        self.copy_disk(&source.directory.path().join(DISK), clones)?;
        source.engine.prepare_snapshot().await
    }

    async fn freeze(&self, source: &mut Self::Vm) -> Result<(Role, Duration)> {
        let began = Instant::now();
        source.engine.snapshot().await?;
        Ok((source.role, began.elapsed()))
    }

    async fn thaw(&self, role: Role, count: usize) -> Result<Vec<Self::Vm>> {
        try_join_all((0..count).map(|_| self.thaw_one(role))).await
    }

    async fn save(&self, source: &mut Self::Vm, _earlier: Option<Role>) -> Result<(Role, Option<u64>)> {
        source.engine.snapshot().await?;
        for file in [SNAPSHOT_MEMORY, SNAPSHOT_STATE] {
            File::open(source.directory.path().join(file))?.sync_all()?;
        }
        Ok((source.role, None))
    }

    async fn restore(&self, role: &mut Role, replaced: Option<&mut Self::Vm>) -> Result<Self::Vm> {
        replaced.map(|vm| vm.process.start_kill()).transpose()?;
        self.thaw_one(*role).await
    }
}

impl<E: Engine> Vm for PeerVm<E> {
    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn pid(&self) -> u32 {
        self.process.id().unwrap_or_default()
    }

    async fn reconnect(&mut self) -> Result<Option<Process>> {
        self.agent = connect(&mut self.process, &self.engine).await?;
        self.agent.start(CONTAINER, true).await.map(Some)
    }

    async fn end(mut self) {
        let _ = self.process.kill().await;
    }
}

pub fn spawn(command: &mut Command, directory: &Path) -> Result<Child> {
    let console = File::options().append(true).open(directory.join(CONSOLE))?;
    command.current_dir(directory).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
    command.spawn().with_context(|| format!("cannot run {:?}", command.as_std().get_program()))
}

/// Repeats `attempt` while the process lives.
pub async fn await_socket(process: &mut Child, attempt: impl AsyncFn() -> Result<UnixStream>) -> Result<UnixStream> {
    poll("a socket of the monitor", async || {
        ensure!(process.try_wait()?.is_none(), "the monitor has ended");
        Ok(attempt().await.ok())
    })
    .await
}

async fn connect(process: &mut Child, engine: &impl Engine) -> Result<Agent> {
    await_socket(process, async || engine.dial().await).await.map(Agent::new)
}

/// Puts the image's EROFS files one after the other.
async fn join_layers(name: &str, mut image: File) -> Result<Vec<Layer>> {
    let mut placed = Vec::new();
    for (slot, layer) in (0..).zip(layers(name).await?) {
        let mut file: File = read_only(&layer.file)?.into_inner()?;
        let offset = image.metadata()?.len();
        placed.push(Layer { slot, offset, length: std::io::copy(&mut file, &mut image)? });
    }
    Ok(placed)
}
