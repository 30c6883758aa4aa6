//! tiffin, by the calls that its shim makes.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tiffin_bare::{CONTAINER, adopt, container, install, layers, start};
use tiffin_proto::monitor::{Layer, Template};
use tiffin_vm::agent::{Agent, Process};
use tiffin_vm::{Frozen, Home, build_settled_template};

use super::{Monitor, Role, SIZE, Vm, succeed};
use crate::job::IDLE;
use crate::node::network;

pub struct Tiffin {
    template: Template,
    layers: Vec<Layer>,
}

pub struct TiffinVm {
    vm: tiffin_vm::Vm,
    role: Role,
    /// A clone's first process, whose input stays open while this lives.
    _main: Option<Process>,
}

impl Tiffin {
    pub async fn build_template() -> Result<Template> {
        build_settled_template(&install(), SIZE).await
    }

    pub async fn new(template: Template, image: &str) -> Result<Self> {
        Ok(Self { template, layers: layers(image).await? })
    }
}

impl Monitor for Tiffin {
    type Vm = TiffinVm;
    type Frozen = (Frozen, Role);

    async fn start(&self, args: &[&str], role: Role) -> Result<(TiffinVm, Process)> {
        let (vm, main) = start(home("source", role)?, &self.template, &self.layers, container(args)?, true).await?;
        Ok((TiffinVm { vm, role, _main: None }, main))
    }

    async fn freeze(&self, source: &mut TiffinVm) -> Result<(Self::Frozen, Duration)> {
        let frozen = source.vm.freeze().await?;
        let pause = frozen.pause();
        Ok(((frozen, source.role), pause))
    }

    async fn thaw(&self, (mut frozen, role): Self::Frozen, count: usize) -> Result<Vec<TiffinVm>> {
        let mut states = Vec::new();
        for _ in 1..count {
            states.push(frozen.copy().await?);
        }
        try_join_all(states.into_iter().chain([frozen]).map(|frozen| thaw_one(frozen, role))).await
    }
}

async fn thaw_one(frozen: Frozen, role: Role) -> Result<TiffinVm> {
    let vm = frozen.thaw(home("clone", role)?).await?;
    let agent = vm.agent();
    let (main, command) =
        tokio::try_join!(biased; adopt(agent, container(&IDLE)?, true), agent.run(CONTAINER, &["true"]))?;
    succeed(command).map(|()| TiffinVm { vm, role, _main: Some(main) })
}

fn home(hostname: &str, role: Role) -> Result<Home> {
    let mut home = tiffin_bare::home(hostname)?;
    if role == Role::Worker {
        (home.tap, home.identity.network) = (Some(network::open_tap()?), Some(network::guest()));
    }
    Ok(home)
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
