//! What surrounds each test: a namespace of its own, evidence on failure, and a check for leaks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};

use crate::Namespace;

static NODE: RwLock<()> = RwLock::new(());

pub fn scenario(name: &str, story: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    let _shared = NODE.read().unwrap_or_else(PoisonError::into_inner);
    run(name, story)
}

/// For a test that measures or disturbs the whole node.
pub fn scenario_alone(name: &str, story: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    let _alone = NODE.write().unwrap_or_else(PoisonError::into_inner);
    run(name, story)
}

fn run(name: &str, story: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    let began = Instant::now();
    let namespace = Namespace::create(name)?;
    let result =
        catch_unwind(AssertUnwindSafe(|| story(&namespace))).unwrap_or_else(|_| Err(anyhow!("a check failed")));
    let result = result.and_then(|()| namespace.empty());
    println!("{name} took {:.0?}", began.elapsed());
    result.or_else(|error| {
        let cache = std::env::var_os("TIFFIN_CACHE").map_or_else(std::env::temp_dir, PathBuf::from);
        let folder = cache.join("evidence").join(namespace.name());
        namespace.save_evidence(&folder).with_context(|| format!("no evidence for this failure: {error:#}"))?;
        Err(error.context(format!("the evidence is in {}", folder.display())))
    })
}
