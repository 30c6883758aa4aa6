//! Whether a pod may take over the containers and volumes of a frozen state.

use anyhow::{Context, Result, bail, ensure};

use crate::node::{Declared, Terms};
use crate::shim::Inheritance;

/// `containers` are known for a pod in the API. `shared` are the writable volumes that it has agreed to share.
pub fn check(inheritance: &Inheritance, containers: Option<&[Declared]>, shared: &[String]) -> Result<()> {
    let unshared = inheritance.volumes.iter().filter(|&(name, &writable)| writable && !shared.contains(name));
    let unshared = Vec::from_iter(unshared.map(|(name, _)| name));
    ensure!(
        unshared.is_empty(),
        "its writable volumes {unshared:?} cannot be copied; to go on with them as they are now, \
         name them in this pod's annotation tiffin.dev/share-volumes"
    );
    let Some(wanted) = containers else { return Ok(()) };
    let names = Vec::from_iter(inheritance.containers.iter().map(|record| &record.observed.name));
    if let Some(extra) = wanted.iter().find(|wanted| !names.contains(&&wanted.name)) {
        bail!("the source has no container {:?}; its containers are {names:?}", extra.name);
    }
    for (record, name) in inheritance.containers.iter().zip(names) {
        let clone = wanted.iter().find(|wanted| wanted.name == *name);
        let clone = clone.with_context(|| format!("the clone lacks the source's container {name:?}"))?;
        record.declared.iter().try_for_each(|source| compare(source, clone))?;
    }
    Ok(())
}

/// A snapshot's word gives a pod no volume, so one that names a volume beyond the pod's spec is a mistake or a forgery.
pub fn check_stored(inheritance: &Inheritance, terms: &Terms) -> Result<()> {
    let is_lacking = |name: &&String| !terms.volumes.iter().any(|it| it.volume == **name);
    if let Some(name) = inheritance.volumes.keys().find(is_lacking).filter(|_| terms.containers.is_some()) {
        bail!("it uses the node's volume {name:?}, which no container of this pod's spec has");
    }
    check(inheritance, terms.containers.as_deref(), &terms.share_volumes)
}

/// For a Sandbox's own suspended state. Nothing else has used its volumes, and a container that it lacks starts anew.
pub fn check_own(inheritance: &Inheritance, terms: &Terms) -> Result<()> {
    let mut terms = Terms { share_volumes: inheritance.volumes.keys().cloned().collect(), ..terms.clone() };
    let is_held = |wanted: &Declared| inheritance.containers.iter().any(|record| record.observed.name == wanted.name);
    terms.containers.iter_mut().for_each(|containers| containers.retain(is_held));
    check_stored(inheritance, &terms)
}

pub fn compare(source: &Declared, clone: &Declared) -> Result<()> {
    let Declared { name, image, command, runs_once } = clone;
    ensure!(*image == source.image, "container {name:?} has the image {image:?}, but {:?} in the source", source.image);
    ensure!(*command == source.command, "container {name:?} has another command or other args than in the source");
    ensure!(*runs_once == source.runs_once, "container {name:?} is an init container in only one of the two pods");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::VolumeUse;

    fn using(volumes: &[(&str, bool)]) -> Inheritance {
        Inheritance { volumes: volumes.iter().map(|&(name, it)| (name.into(), it)).collect(), ..Default::default() }
    }

    #[test]
    fn s9_each_writable_volume_needs_consent_by_its_name() {
        let inheritance = using(&[("data", true), ("models", false), ("cache", true)]);
        assert!(
            check(&inheritance, None, &["models".into()]).unwrap_err().to_string().contains(r#"["cache", "data"]"#)
        );
        check(&inheritance, None, &["data".into(), "cache".into()]).unwrap();
    }

    #[test]
    fn e9_a_volume_beyond_the_spec_is_refused() {
        let data = VolumeUse { container: "main".into(), path: "/a".into(), volume: "data".into(), part: "".into() };
        let terms = Terms { volumes: vec![data], containers: Some(Vec::new()), ..Terms::default() };
        check_stored(&using(&[("data", false)]), &terms).unwrap();
        assert!(check_stored(&using(&[("canary", false)]), &terms).unwrap_err().to_string().contains("\"canary\""));
    }
}
