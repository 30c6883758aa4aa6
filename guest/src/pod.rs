//! The pod's containers, and their processes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tiffin_proto::guest::{self, Answer, Command, Event, Exit, Layer, Output, PidNamespace, oci};

use crate::cgroup::Cgroup;
use crate::container::{Berth, Container, DeviceFilter, Image, State};
use crate::host::Host;
use crate::process::spawn::{self, Child};
use crate::process::{Processes, reap};
use crate::storage::Storage;
use crate::thrashing::Alarm;

pub struct Pod {
    /// The parent of every container's.
    cgroup: Cgroup,
    _primer: Cgroup,
    image: Image,
    devices: DeviceFilter,
    pub storage: Storage,
    /// On the disk in slot 0.
    spare: Option<Berth>,
    last_berth: u64,
    containers: BTreeMap<String, Container>,
    /// The first process of the PID namespace that containers may share, once one has asked for it.
    shared_init: Option<Child>,
    pub processes: Processes,
    pub memory_alarm: Alarm,
}

impl Pod {
    pub fn prepare() -> Result<Self> {
        let (cgroup, devices) = (Cgroup::for_pod()?, DeviceFilter::load()?);
        // The first device filter and the first processor quota each make the kernel rewrite its own
        // code, which pods could then no longer share. An empty cgroup has both from the start.
        let (mut primer, mut resources) = (Cgroup::create("primer")?, oci::LinuxResources::default());
        primer.limit(resources.set_unified(Some([("cpu.max".into(), "100000".into())].into())))?;
        devices.apply(&primer, &resources)?;
        let mut storage = Storage::default();
        Ok(Self {
            spare: Some(Berth::new(0, &cgroup, storage.disk(0)?)?),
            storage,
            last_berth: 0,
            memory_alarm: Alarm::new(&cgroup)?,
            cgroup,
            _primer: primer,
            image: Image::default(),
            devices,
            containers: BTreeMap::new(),
            shared_init: None,
            processes: Processes::default(),
        })
    }

    pub fn is_stopped(&self) -> bool {
        self.cgroup.is_frozen()
    }

    pub fn stop(&mut self) -> Result<()> {
        self.cgroup.set_frozen(true)?;
        self.cgroup.wait_for("frozen 1").context("cannot stop the containers")?;
        self.storage.flush()
    }

    pub fn resume(&mut self) -> Result<()> {
        self.cgroup.set_frozen(false)
    }

    pub fn limit_processes(&mut self, limit: Option<u64>) -> Result<()> {
        let limit = limit.map_or("max".into(), |limit| limit.to_string());
        self.cgroup.limit(oci::LinuxResources::default().set_unified(Some([("pids.max".into(), limit)].into())))
    }

    /// Moves the stop from the pod to each container, so that they can be released one by one.
    pub fn hold_containers(&mut self) -> Result<()> {
        self.containers.values_mut().try_for_each(|container| container.cgroup.set_frozen(true))?;
        self.resume()
    }

    pub fn container(&mut self, name: &str) -> Result<&mut Container> {
        find(&mut self.containers, name)
    }

    pub fn create(&mut self, definition: guest::Container, layers: &[Layer]) -> Result<()> {
        let name = definition.name.clone();
        ensure!(!self.containers.contains_key(&name), "the guest already has a container {name:?}");
        let lower = self.image.mount(layers)?;
        let container = self
            .take_berth(definition.disk)
            .and_then(|berth| Container::create(definition, berth, &lower, &self.devices, &mut self.storage))
            .with_context(|| format!("cannot create container {name:?}"))?;
        self.containers.insert(name, container);
        Ok(())
    }

    fn take_berth(&mut self, disk: u32) -> Result<Berth> {
        if let Some(spare) = self.spare.take().filter(|_| disk == 0) {
            return Ok(spare);
        }
        self.last_berth += 1;
        Berth::new(self.last_berth, &self.cgroup, self.storage.disk(disk)?)
    }

    pub fn adopt(&mut self, definition: guest::Container) -> Result<()> {
        let name = definition.name.clone();
        let container = find(&mut self.containers, &name)?;
        container.adopt(definition, &mut self.storage).with_context(|| format!("cannot adopt container {name:?}"))
    }

    pub fn start(&mut self, id: u64, name: &str, stdin: bool, buffer: &mut [u8], host: &mut Host) -> Result<()> {
        let container = find(&mut self.containers, name)?;
        match &container.state {
            State::Created => return self.start_new(id, name, stdin, host),
            State::Running(init) => self.processes.attach(init.pid, id, stdin, buffer)?,
            State::Exited(_) => {}
        }
        container.cgroup.set_frozen(false)?;
        host.answer(id, Ok(Answer::Nothing));
        if let State::Exited(exit) = container.state {
            host.send(id, Event::Output(Output::Exit(exit)));
        }
        Ok(())
    }

    fn start_new(&mut self, id: u64, name: &str, stdin: bool, host: &mut Host) -> Result<()> {
        ensure!(!self.is_stopped(), "the pod is stopped");
        self.container(name)?.cgroup.set_frozen(false)?;
        let pid_namespace = match &self.containers[name].pid_namespace {
            PidNamespace::Own => None,
            PidNamespace::Pod => Some(&*match &mut self.shared_init {
                Some(init) => init,
                none => none.insert(spawn::idle_init()?),
            }),
            PidNamespace::Container(other) => match self.containers.get(other).map(|other| &other.state) {
                Some(State::Running(init)) => Some(init),
                _ => bail!("container {other:?}, whose processes {name:?} is to see, is not running"),
            },
        };
        let (init, mut process) = self.containers[name].start(id, pid_namespace, stdin)?;
        // Requests that follow may need the container's namespaces, so this launch is awaited.
        process.await_launch()?;
        host.answer(id, Ok(Answer::Nothing));
        self.processes.add(process);
        self.container(name)?.state = State::Running(init);
        Ok(())
    }

    pub fn exec(&mut self, id: u64, name: &str, command: Command, stdin: bool) -> Result<()> {
        let process = self.container(name)?.exec(id, command, stdin)?;
        self.processes.add(process);
        Ok(())
    }

    pub fn delete(&mut self, name: &str) -> Result<()> {
        if let Some(container) = self.containers.get(name) {
            container.cgroup.empty().with_context(|| format!("cannot end the processes of container {name:?}"))?;
            self.containers.remove(name);
        }
        Ok(())
    }

    pub fn relieve_memory(&mut self) -> Result<()> {
        for (name, container) in &mut self.containers {
            if let Err(error) = container.thrashing.look(&container.cgroup) {
                eprintln!("tiffin-agent: container {name:?}: {error:#}");
            }
        }
        self.memory_alarm.acknowledge()
    }

    pub fn reap(&mut self) {
        while let Some((pid, code)) = reap() {
            self.shared_init.take_if(|init| init.pid == pid);
            let Some(process) = self.processes.running(pid) else { continue };
            let container = self.containers.get_mut(&process.container);
            let oom_killed =
                code != 0 && container.as_ref().is_some_and(|container| container.cgroup.ran_out_of_memory());
            let exit = Exit { code, oom_killed };
            process.exited(exit);
            if let Some(container) = container {
                container.note_exit(pid, exit);
            }
        }
    }
}

fn find<'a>(containers: &'a mut BTreeMap<String, Container>, name: &str) -> Result<&'a mut Container> {
    containers.get_mut(name).with_context(|| format!("the guest has no container {name:?}"))
}
