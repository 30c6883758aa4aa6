//! tiffin, by the calls that its shim makes.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tiffin_bare::{BUSYBOX, CONTAINER, container, home, install, layers};
use tiffin_proto::node::{Layer, Template};
use tiffin_vm::agent::{Agent, Process};
use tiffin_vm::{Frozen, build_settled_template};

use super::{Monitor, Role, SIZE, Vm, succeed};
use crate::job::IDLE;

pub struct Tiffin {
    template: Template,
    layers: Vec<Layer>,
}

pub struct TiffinVm {
    vm: tiffin_vm::Vm,
    /// A clone's first process, whose input stays open while this lives.
    _main: Option<Process>,
}

impl Tiffin {
    pub async fn new() -> Result<Self> {
        Ok(Self { template: build_settled_template(&install(), SIZE).await?, layers: layers(BUSYBOX).await? })
    }
}

impl Monitor for Tiffin {
    type Vm = TiffinVm;
    type Frozen = Frozen;

    async fn start(&self, args: &[&str], _: Role) -> Result<(TiffinVm, Process)> {
        let blank = Frozen::load(&install(), self.template.clone(), None).await?;
        let vm = blank.thaw(home("source")?).await?;
        let (layers, agent) = (vm.attach(self.layers.clone()).await?, vm.agent());
        let ((), main) =
            tokio::try_join!(biased; agent.create(container(args)?, layers), agent.start(CONTAINER, true))?;
        Ok((TiffinVm { vm, _main: None }, main))
    }

    async fn freeze(&self, source: &mut TiffinVm) -> Result<(Frozen, Duration)> {
        let frozen = source.vm.freeze().await?;
        let pause = frozen.pause();
        Ok((frozen, pause))
    }

    async fn thaw(&self, mut frozen: Frozen, count: usize) -> Result<Vec<TiffinVm>> {
        let mut states = Vec::new();
        for _ in 1..count {
            states.push(frozen.copy().await?);
        }
        try_join_all(states.into_iter().chain([frozen]).map(thaw_one)).await
    }
}

async fn thaw_one(frozen: Frozen) -> Result<TiffinVm> {
    let vm = frozen.thaw(home("clone")?).await?;
    let agent = vm.agent();
    let ((), main, command) = tokio::try_join!(biased;
        agent.adopt(container(&IDLE)?),
        agent.start(CONTAINER, true),
        agent.run(CONTAINER, &["true"]),
    )?;
    succeed(command).map(|()| TiffinVm { vm, _main: Some(main) })
}

impl Vm for TiffinVm {
    fn agent(&self) -> &Agent {
        self.vm.agent()
    }

    fn pid(&self) -> u32 {
        self.vm.pid().as_raw() as u32
    }

    async fn end(self) {
        self.vm.kill().await;
    }
}
