//! A stored snapshot, and reading it back.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::budget::on_disk;
use crate::chunk::{Chunk, Decoder, Verified};
use crate::manifest::{self, Manifest};
use crate::namespace::{Namespace, if_found};
use crate::{Description, Part, parallel};

/// It does not keep the snapshot from being removed, and reading fails after that, unless it is pinned.
#[derive(Clone)]
pub struct Snapshot(Arc<Stored>);

struct Stored {
    namespace: Namespace,
    directory: PathBuf,
    manifest: Manifest,
    digest: blake3::Hash,
    manifest_bytes: u64,
}

impl Snapshot {
    /// `file` is the manifest's.
    pub(crate) fn new(namespace: Namespace, directory: PathBuf, manifest: Manifest, file: &[u8]) -> Self {
        let (digest, manifest_bytes) = (blake3::hash(file), file.len() as u64);
        Self(Arc::new(Stored { namespace, directory, manifest, digest, manifest_bytes }))
    }

    pub(crate) fn open(namespace: Namespace, id: &str) -> Result<Option<Self>> {
        let (directory, owner) = (namespace.snapshot(id)?, format!("snapshot {id:?}"));
        if !directory.try_exists().with_context(|| format!("looking for {owner}"))? {
            return Ok(None);
        }
        let file = if_found(File::open(directory.join(manifest::NAME))).with_context(|| format!("opening {owner}"))?;
        let Some(file) = file else {
            ensure!(!directory.exists(), "{owner} is damaged: its manifest is missing");
            return Ok(None);
        };
        let (manifest, file) = Manifest::read(file, &owner)?;
        ensure!(manifest.id == id, "{owner} is damaged: it has the manifest of {:?}", manifest.id);
        Ok(Some(Self::new(namespace, directory, manifest, &file)))
    }

    pub fn id(&self) -> &str {
        &self.0.manifest.id
    }

    pub fn description(&self) -> &Description {
        &self.0.manifest.description
    }

    /// The BLAKE3 of the manifest, and so of everything in the snapshot.
    pub fn digest(&self) -> String {
        self.0.digest.to_string()
    }

    /// The bytes of all parts outside their holes.
    pub fn size(&self) -> u64 {
        self.0.manifest.data_bytes()
    }

    /// The disk space that writing it took.
    pub fn added_bytes(&self) -> u64 {
        self.0.manifest.added_bytes.saturating_add(on_disk(self.0.manifest_bytes))
    }

    pub fn part(&self, name: &str) -> Option<&Part> {
        self.0.manifest.parts.get(name)
    }

    /// Its directory. While that is open, in whatever process, its chunks outlast its removal.
    pub fn pin(&self) -> Result<File> {
        let Stored { directory, .. } = &*self.0;
        let file = if_found(File::open(directory)).with_context(|| format!("opening snapshot {:?}", self.id()))?;
        // A collector that had the lock first has removed it.
        let file = file.filter(|file| file.try_lock_shared().is_ok() && directory.exists());
        file.with_context(|| format!("snapshot {:?} has been removed", self.id()))
    }

    /// Frees its chunks, if it has been removed and its last pin has gone.
    pub fn unpinned(&self) -> Result<()> {
        if self.is_removed() { self.0.namespace.collect() } else { Ok(()) }
    }

    pub fn is_removed(&self) -> bool {
        !self.0.directory.exists()
    }

    /// Reads every chunk. It leaves half the cores to the pods that are starting from it.
    pub fn verify(&self) -> Result<()> {
        let (chunks, threads) = (Vec::from_iter(self.0.manifest.chunks()), parallel::CORES.div_ceil(2));
        parallel::map(threads, &chunks, Decoder::new, |decoder, chunk| self.read(*chunk, decoder).map(drop)).map(drop)
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub(crate) fn read<'a>(&self, chunk: Chunk, decoder: &'a mut Decoder) -> Result<Verified<'a>> {
        let (Stored { namespace, directory, .. }, id) = (&*self.0, self.id());
        let file = if_found(File::open(directory.join(&*chunk.name())));
        let Some(file) = file.with_context(|| format!("opening {chunk} of snapshot {id:?}"))? else {
            ensure!(!self.is_removed(), "snapshot {id:?} has been removed");
            bail!("snapshot {id:?} is damaged: {chunk} is missing");
        };
        let verified = decoder.read(chunk, &file).or_else(|error| namespace.evict(chunk, &file).and(Err(error)));
        verified.with_context(|| format!("{chunk} of snapshot {id:?} is damaged"))
    }
}
