//! A stored snapshot, and reading it back.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::budget::on_disk;
use crate::chunk::{self, Chunk, Decoder, Verified};
use crate::manifest::{self, Manifest};
use crate::namespace::{Namespace, if_found};
use crate::{Description, Part, parallel};

/// It does not keep the snapshot from being removed, and reading fails after that.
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

    /// Makes a file equal to a part, holes included, and does not sync it. Only verified bytes are written.
    pub fn unpack(&self, name: &str, into: &File) -> Result<()> {
        let part = self.part(name).with_context(|| format!("snapshot {:?} has no part {name:?}", self.id()))?;
        let unpack = || {
            // ext4 writes a file out when it is closed if it was cut to nothing, even from nothing.
            if into.metadata()?.len() > 0 {
                into.set_len(0)?;
            }
            into.set_len(part.bytes)?;
            let uses = part.uses(part.extents.iter().copied());
            parallel::map(*parallel::CORES, &uses, Decoder::new, |decoder, (chunk, extents)| {
                let plain = self.read(*chunk, decoder)?.plain;
                for extent in extents {
                    let (pages, bytes) = (&plain[chunk::span(extent.page, extent.pages)], part.bytes_of(extent));
                    into.write_all_at(&pages[..(bytes.end - bytes.start) as usize], bytes.start)?;
                }
                Ok(())
            })
        };
        unpack().map(drop).with_context(|| format!("unpacking part {name:?}"))
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub(crate) fn read<'a>(&self, chunk: Chunk, decoder: &'a mut Decoder) -> Result<Verified<'a>> {
        let (Stored { namespace, directory, .. }, id) = (&*self.0, self.id());
        let file = if_found(File::open(directory.join(&*chunk.name())));
        let Some(file) = file.with_context(|| format!("opening {chunk} of snapshot {id:?}"))? else {
            ensure!(directory.exists(), "snapshot {id:?} has been removed");
            bail!("snapshot {id:?} is damaged: {chunk} is missing");
        };
        let verified = decoder.read(chunk, &file).or_else(|error| namespace.evict(chunk, &file).and(Err(error)));
        verified.with_context(|| format!("{chunk} of snapshot {id:?} is damaged"))
    }
}
