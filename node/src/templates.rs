//! Blank guests, booted once for each size that is in use.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use tiffin_proto::monitor::Size;
use tiffin_proto::node::Template;
use tiffin_vm::Install;

use crate::flights::Flights;

const MAX_TEMPLATES: usize = 8;
const BOOTS_AT_ONCE: usize = 2;
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Templates {
    install: Arc<Install>,
    /// The most recently used is last.
    kept: Arc<Mutex<Vec<Template>>>,
    boots: Flights<Size, Template>,
}

impl Templates {
    pub fn new(install: Install) -> Self {
        Self {
            install: Arc::new(install),
            kept: Arc::default(),
            boots: Flights::new(BOOTS_AT_ONCE),
        }
    }

    pub async fn get(&self, size: Size) -> Result<Template> {
        if let Some(template) = self.reuse(size) {
            return Ok(template);
        }
        let (install, kept) = (self.install.clone(), self.kept.clone());
        let boot = async move {
            let began = Instant::now();
            let template = tiffin_vm::build_template(&install, size).await?;
            eprintln!(
                "built a template of {} vCPU and {} MiB in {:.1?}",
                size.vcpus,
                size.memory >> 20,
                began.elapsed()
            );
            let mut kept = kept.lock().unwrap();
            if kept.len() == MAX_TEMPLATES {
                kept.remove(0);
            }
            kept.push(template.clone());
            Ok(template)
        };
        self.boots.join(size, boot).await
    }

    /// Having `/dev/kvm` does not prove that a guest boots, so this tries until one does.
    pub async fn trial_boot(&self, size: Size) {
        while let Err(error) = self.get(size).await {
            eprintln!("the trial boot failed: {error:#}");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    fn reuse(&self, size: Size) -> Option<Template> {
        let mut kept = self.kept.lock().unwrap();
        let index = kept.iter().position(|template| template.size == size)?;
        kept[index..].rotate_left(1);
        kept.last().cloned()
    }
}
