//! tiffin, by the calls that its shim and its daemon make.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tiffin_bare::{Shelf, adopt, container, install, layers, network, start};
use tiffin_proto::monitor::{Layer, Template};
use tiffin_store::Snapshot;
use tiffin_vm::agent::{Agent, Process};
use tiffin_vm::snapshot::{Base, Mount};
use tiffin_vm::{Frozen, Home, build_settled_template};

use super::{Monitor, Role, SIZE, Vm, run_true};
use crate::job::{IDLE, Kept};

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

/// A snapshot, and what the daemon may keep of it.
pub struct Saved {
    snapshot: Snapshot,
    state: Option<Frozen>,
    files: Option<Template>,
    /// Each source has its own, so that no run finds another's chunks.
    shelf: Shelf,
}

impl Tiffin {
    pub async fn build_template() -> Result<Template> {
        build_settled_template(&install(), SIZE).await
    }

    pub async fn new(template: Template, image: &str) -> Result<Self> {
        Ok(Self { template, layers: layers(image).await? })
    }

    fn mount(&self, snapshot: &Snapshot) -> Result<Template> {
        Mount::new(&install(), snapshot.clone())?
            .template(|id| self.layers.iter().find(|layer| layer.id == id).cloned())
    }
}

impl Monitor for Tiffin {
    type Vm = TiffinVm;
    type Frozen = (Frozen, Role);
    type Saved = Saved;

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
        try_join_all(states.into_iter().chain([frozen]).map(|frozen| thaw_one(frozen, role, None))).await
    }

    async fn save(&self, source: &mut TiffinVm, earlier: Option<Saved>) -> Result<(Saved, Option<u64>)> {
        let mut state = source.vm.freeze().await?;
        let (id, shelf, base) = match earlier {
            Some(Saved { snapshot, state, shelf, .. }) => ("second", shelf, Some(Base { snapshot, state })),
            None => ("first", Shelf::new()?, None),
        };
        let snapshot = shelf.save(id, &mut state, base).await?;
        let added = snapshot.added_bytes();
        Ok((Saved { snapshot, state: Some(state), files: None, shelf }, Some(added)))
    }

    async fn prepare_restore(&self, saved: &mut Saved, from: Kept) -> Result<()> {
        saved.state.take_if(|_| !matches!(from, Kept::State));
        if let Kept::Files = from {
            saved.files = Some(self.mount(&saved.snapshot)?);
            self.restore(saved, None).await?.end().await;
        }
        Ok(())
    }

    async fn restore(&self, saved: &mut Saved, replaced: Option<&mut TiffinVm>) -> Result<TiffinVm> {
        let frozen = match (&mut saved.state, &saved.files) {
            (Some(state), _) => state.copy().await?,
            (None, Some(files)) => Frozen::load(&install(), files.clone(), None).await?,
            (None, None) => Frozen::load(&install(), self.mount(&saved.snapshot)?, None).await?,
        };
        thaw_one(frozen, Role::Source, replaced).await
    }
}

async fn thaw_one(frozen: Frozen, role: Role, replaced: Option<&mut TiffinVm>) -> Result<TiffinVm> {
    let vm = frozen.thaw(home("clone", role)?).await?;
    drop(replaced.map(|old| old.vm.kill()));
    let (main, ()) = tokio::try_join!(biased; adopt(vm.agent(), container(&IDLE)?, true), run_true(vm.agent()))?;
    Ok(TiffinVm { vm, role, _main: Some(main) })
}

fn home(hostname: &str, role: Role) -> Result<Home> {
    let mut home = tiffin_bare::home(hostname)?;
    if role == Role::Worker {
        network::connect(&mut home)?;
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
