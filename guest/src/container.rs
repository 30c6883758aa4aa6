//! One container: its files, its cgroup and its first process.

mod devices;
mod enter;
mod errand;
mod image;
mod mirror;
mod mounts;
mod seccomp;
mod seed;
mod volumes;

use std::os::fd::AsFd;
use std::path::{Component, Path};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use nix::unistd::Pid;
use tiffin_proto::guest::{self, Command, Exit, PidNamespace, oci};

pub use self::devices::DeviceFilter;
pub use self::image::Image;
use self::image::Rootfs;
use self::seccomp::Filter;
use self::volumes::Volumes;
use crate::cgroup::Cgroup;
use crate::process::spawn::{Child, Place};
use crate::process::{self, Process};
use crate::storage::{Disk, Storage};
use crate::thrashing::Watch;

/// Besides the PID namespace. The first process may have left those of the pod for its own.
const JOINED_BY_EXEC: CloneFlags = CloneFlags::CLONE_NEWNS
    .union(CloneFlags::CLONE_NEWCGROUP)
    .union(CloneFlags::CLONE_NEWNET)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS);

/// Dropping it removes its files and its cgroup.
pub struct Container {
    name: String,
    spec: oci::Spec,
    filter: Option<Filter>,
    pub pid_namespace: PidNamespace,
    pub state: State,
    pub cgroup: Cgroup,
    pub volumes: Volumes,
    pub thrashing: Watch,
    rootfs: Rootfs,
}

pub enum State {
    Created,
    Running(Child),
    Exited(Exit),
}

/// What every container needs, whichever it is. The first is made at boot.
pub struct Berth {
    cgroup: Cgroup,
    rootfs: Rootfs,
}

impl Berth {
    pub fn new(number: u64, pod: &Cgroup, disk: Rc<Disk>) -> Result<Self> {
        Ok(Self { cgroup: pod.child(&number.to_string())?, rootfs: Rootfs::new(number, disk)? })
    }
}

impl Container {
    /// `lower` is the image, as overlayfs takes it.
    pub fn create(
        definition: guest::Container,
        berth: Berth,
        lower: &str,
        devices: &DeviceFilter,
        storage: &mut Storage,
    ) -> Result<Self> {
        let guest::Container { name, spec, mounts, pid_namespace, disk: _ } = definition;
        let Berth { mut cgroup, rootfs } = berth;
        check_name(&name)?;
        let filter = Filter::of(&spec)?;
        let resources = resources(&spec);
        cgroup.limit(&resources)?;
        if !devices::is_privileged(&spec) {
            devices.apply(&cgroup, &resources)?;
        }
        rootfs.mount(lower)?;
        let mut volumes = Volumes::new(&name)?;
        volumes.replace(&mounts, &rootfs, storage, None)?;
        Ok(Self {
            name,
            spec,
            filter,
            pid_namespace,
            state: State::Created,
            cgroup,
            volumes,
            thrashing: Watch::default(),
            rootfs,
        })
    }

    pub fn adopt(&mut self, definition: guest::Container, storage: &mut Storage) -> Result<()> {
        let init = if let State::Running(init) = &self.state { Some(init) } else { None };
        self.volumes.replace(&definition.mounts, &self.rootfs, storage, init)?;
        self.cgroup.replace_limits(&resources(&definition.spec))?;
        self.spec = definition.spec;
        Ok(())
    }

    /// The process joins the PID namespace of `neighbour`, or else gets its own.
    pub fn start(&self, id: u64, neighbour: Option<&Child>, stdin: bool) -> Result<(Child, Process)> {
        let own = if neighbour.is_none() { CloneFlags::CLONE_NEWPID } else { CloneFlags::empty() };
        let namespaces = own | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP;
        let place = Place { cgroup: Some(self.cgroup.as_fd()), namespaces, neighbour };
        let process = self.main_process()?;
        Process::launch(id, &self.name, place, process, stdin, |stdio| {
            // Under runc it would see the node's root cgroup, in which a nested engine can set limits.
            if devices::is_privileged(&self.spec) {
                self.cgroup.make_divisible()?;
            }
            mounts::build(&self.spec, self.rootfs.path(), self.volumes.binds())?;
            enter::run(self.filter.as_ref(), process, enter::args(process), stdio)
        })
    }

    pub fn exec(&self, id: u64, command: Command, stdin: bool) -> Result<Process> {
        let (State::Running(init), false) = (&self.state, self.cgroup.is_frozen()) else {
            bail!("container {:?} is not running", self.name);
        };
        let mut like_first = self.main_process()?.clone();
        like_first.set_terminal(None);
        let process = if let Command::Process(process) = &command { process } else { &like_first };
        let place = Place { cgroup: Some(self.cgroup.as_fd()), namespaces: CloneFlags::empty(), neighbour: Some(init) };
        let (_, process) = Process::launch(id, &self.name, place, process, stdin, |stdio| {
            setns(&init.pidfd, JOINED_BY_EXEC).context("cannot enter the container")?;
            let args = match &command {
                Command::Process(process) => enter::args(process),
                Command::Args(args) => args,
                Command::Line(line) => &enter::words(line)?,
                Command::Errand(errand, path) => {
                    enter::stay(self.filter.as_ref(), process, stdio)?;
                    errand::run(*errand, path)
                }
            };
            enter::run(self.filter.as_ref(), process, args, stdio)
        })?;
        Ok(process)
    }

    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        match &self.state {
            _ if all && signal == libc::SIGKILL => self.cgroup.kill(),
            _ if all => self.cgroup.pids()?.into_iter().try_for_each(|pid| process::signal(pid, signal)),
            State::Running(init) => process::signal(init.pid, signal),
            State::Created | State::Exited(_) => Ok(()),
        }
    }

    /// A container ends with its first process, also where that leaves no PID namespace to end.
    pub fn note_exit(&mut self, pid: Pid, exit: Exit) {
        if matches!(&self.state, State::Running(init) if init.pid == pid) {
            self.state = State::Exited(exit);
            // Deleting the container tries again, and reports a failure.
            let _ = self.cgroup.kill();
        }
    }

    fn main_process(&self) -> Result<&oci::Process> {
        self.spec.process().as_ref().context("the container's specification names no process")
    }
}

fn resources(spec: &oci::Spec) -> oci::LinuxResources {
    spec.linux().as_ref().and_then(|linux| linux.resources().clone()).unwrap_or_default()
}

/// Names become file names.
fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_file_name = matches!(Path::new(name).components().next(), Some(Component::Normal(_)));
    ensure!(plain && is_file_name, "the name {name:?} is not made of letters, digits, '-', '_' and '.'");
    Ok(())
}
