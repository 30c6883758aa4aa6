//! All the snapshots of a node.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};

use crate::budget::Account;
use crate::namespace::{Namespace, PRIVATE, Root, make_directory, names};
use crate::{Budget, Description, Draft, Snapshot, archive};

#[derive(Clone)]
pub struct Store(Arc<Root>);

impl Store {
    /// Removes what interrupted writes left. Only one process may use a root at a time.
    pub fn open(root: &Path, budget: Budget) -> Result<Self> {
        let opening = || format!("opening the snapshots in {}", root.display());
        make_directory(root)?;
        fs::set_permissions(root, Permissions::from_mode(PRIVATE)).with_context(opening)?;
        let account = Account::new(root, budget);
        let store = Self(Arc::new(Root { path: root.into(), account, last_scratch: 0.into() }));
        store.in_each_namespace(Namespace::recover).with_context(opening)?;
        Ok(store)
    }

    /// Once `cancelled` is set, the draft fails at its next chunk.
    pub fn begin(&self, namespace: &str, cancelled: Arc<AtomicBool>) -> Result<Draft> {
        Draft::new(self.namespace(namespace)?, cancelled).map_err(|error| self.0.account.explain(error))
    }

    pub fn get(&self, namespace: &str, id: &str) -> Result<Option<Snapshot>> {
        Snapshot::open(self.namespace(namespace)?, id)
    }

    /// The namespace and id of each snapshot, damaged ones too.
    pub fn list(&self) -> Result<Vec<(String, String)>> {
        let mut all = Vec::new();
        for namespace in names(&self.0.path)? {
            let ids = names(&self.namespace(&namespace)?.snapshots())?;
            all.extend(ids.into_iter().map(|id| (namespace.clone(), id)));
        }
        all.sort();
        Ok(all)
    }

    /// Removes a snapshot if it is there, and the chunks that no other one uses.
    pub fn remove(&self, namespace: &str, id: &str) -> Result<()> {
        self.namespace(namespace)?.remove(id).with_context(|| format!("removing snapshot {id:?}"))
    }

    /// Removes the chunks that no snapshot or draft uses.
    pub fn collect(&self) -> Result<()> {
        self.in_each_namespace(Namespace::collect)
    }

    /// Verifies all of an archive, and reads nothing beyond its end marker.
    pub fn import(
        &self,
        namespace: &str,
        archive: impl Read,
        cancelled: Arc<AtomicBool>,
    ) -> Result<(Draft, Description)> {
        let mut draft = self.begin(namespace, cancelled)?;
        let imported = archive::import(archive, &mut draft, self.0.account.free_space()?);
        let description = imported.map_err(|error| self.0.account.explain(error))?;
        Ok((draft, description))
    }

    pub fn export(&self, snapshot: &Snapshot, archive: impl Write, cancelled: Arc<AtomicBool>) -> Result<()> {
        archive::export(snapshot, archive, &cancelled)
    }

    fn namespace(&self, name: &str) -> Result<Namespace> {
        Namespace::new(&self.0, name)
    }

    fn in_each_namespace(&self, work: impl Fn(&Namespace) -> Result<()>) -> Result<()> {
        names(&self.0.path)?.iter().try_for_each(|name| work(&self.namespace(name)?))
    }
}
