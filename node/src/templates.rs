//! Blank guests, booted for each size that is in use.
//!
//! The first pod of a size gets a template that is saved as soon as it has booted. A settled one,
//! which takes longer and makes lighter pods, replaces it in the background.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use tiffin_proto::monitor::{Size, Template};
use tiffin_vm::Install;
use tokio::sync::Semaphore;

use crate::flights::Flights;

const MAX_TEMPLATES: usize = 8;
const BOOTS_AT_ONCE: usize = 2;
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Templates {
    install: Install,
    /// The most recently used is last.
    kept: Mutex<Vec<Template>>,
    boots: Flights<Size, Template>,
    settling: Semaphore,
}

impl Templates {
    pub fn new(install: Install) -> Arc<Self> {
        let (boots, settling) = (Flights::new(BOOTS_AT_ONCE), Semaphore::new(1));
        Arc::new(Self { install, kept: Mutex::default(), boots, settling })
    }

    pub async fn get(self: &Arc<Self>, size: Size) -> Result<Template> {
        match self.reuse(size) {
            Some(template) => Ok(template),
            None => self.boots.join(size, self.clone().boot(size)).await,
        }
    }

    /// Having `/dev/kvm` does not prove that a guest boots, so this tries until one does.
    pub async fn trial_boot(self: &Arc<Self>, size: Size) {
        while let Err(error) = self.get(size).await {
            eprintln!("the trial boot failed: {error:#}");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    fn reuse(&self, size: Size) -> Option<Template> {
        let mut kept = self.kept.lock().unwrap();
        let index = kept.iter().position(|template| template.inventory.size == size)?;
        kept[index..].rotate_left(1);
        kept.last().cloned()
    }

    async fn boot(self: Arc<Self>, size: Size) -> Result<Template> {
        let template = logged("template", tiffin_vm::build_template(&self.install, size)).await?;
        tokio::spawn(self.clone().settle(size));
        let mut kept = self.kept.lock().unwrap();
        if kept.len() == MAX_TEMPLATES {
            kept.remove(0);
        }
        kept.push(template.clone());
        Ok(template)
    }

    async fn settle(self: Arc<Self>, size: Size) {
        let _turn = self.settling.acquire().await;
        match logged("settled template", tiffin_vm::build_settled_template(&self.install, size)).await {
            Ok(settled) => {
                if let Some(kept) = self.kept.lock().unwrap().iter_mut().find(|kept| kept.inventory.size == size) {
                    *kept = settled;
                }
            }
            Err(error) => eprintln!("cannot build a settled template: {error:#}"),
        }
    }
}

async fn logged(kind: &str, build: impl Future<Output = Result<Template>>) -> Result<Template> {
    let began = Instant::now();
    let template = build.await?;
    let Size { vcpus, memory } = template.inventory.size;
    eprintln!("built a {kind} of {vcpus} vCPU and {} MiB in {:.1?}", memory >> 20, began.elapsed());
    Ok(template)
}
