//! A draft's directory, and the order of writes and syncs that makes it a snapshot.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, AtFlags, Mode, OFlags, fadvise, linkat, openat, renameat};
use rustix::io::Errno;

use super::carry_on;
use crate::budget::on_disk;
use crate::chunk::{Chunk, Decoder};
use crate::namespace::{Namespace, sync};
use crate::{manifest, parallel};

/// Syncs that wait at the same time share one flush of the disk.
const SYNCING_THREADS: usize = 8;

pub struct Scratch {
    pub namespace: Namespace,
    path: PathBuf,
    directory: File,
    pool: File,
    /// The chunks that are not in the pool yet, each with the bytes that it has reserved.
    written: Mutex<Vec<(Chunk, u64)>>,
    published: bool,
}

impl Scratch {
    pub fn new(namespace: Namespace) -> Result<Self> {
        let path = namespace.make_scratch().inspect_err(|_| drop(namespace.collect()))?;
        let opened = File::open(&path).and_then(|directory| Ok((directory, File::open(namespace.pool())?)));
        let (directory, pool) = opened.inspect_err(|_| drop(namespace.discard(&path)))?;
        Ok(Self { namespace, path, directory, pool, written: Mutex::default(), published: false })
    }

    /// Links a chunk from the pool, and says whether the draft has it now.
    pub fn share(&self, chunk: Chunk) -> bool {
        let name = &*chunk.name();
        matches!(linkat(&self.pool, name, &self.directory, name, AtFlags::empty()), Ok(()) | Err(Errno::EXIST))
    }

    /// Verifies a shared chunk. A damaged one leaves both the draft and the pool.
    pub fn keep_if_sound(&self, chunk: Chunk, decoder: &mut Decoder) -> Result<bool> {
        let path = self.path.join(&*chunk.name());
        let file = File::open(&path)?;
        let sound = decoder.read(chunk, &file).is_ok();
        if !sound {
            self.namespace.evict(chunk, &file)?;
            fs::remove_file(path)?;
        }
        Ok(sound)
    }

    /// Writes a chunk, unless the draft has it or another thread is writing it.
    pub fn write<'a>(&self, chunk: Chunk, encode: impl FnOnce() -> [&'a [u8]; 2]) -> Result<()> {
        let file = match self.create(&chunk.name()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
            file => file?,
        };
        let stored = encode();
        let bytes = on_disk(stored.iter().map(|piece| piece.len() as u64).sum());
        self.namespace.account().reserve(bytes)?;
        self.written().push((chunk, bytes));
        Ok(write_behind(file, &stored)?)
    }

    pub fn added_bytes(&self) -> u64 {
        self.written().iter().map(|(_, bytes)| bytes).sum()
    }

    /// Gives the snapshot's directory.
    pub fn publish(mut self, id: &str, manifest: &[u8], cancelled: &AtomicBool) -> Result<PathBuf> {
        let target = self.namespace.snapshot(id)?;
        ensure!(!target.exists(), "snapshot {id:?} exists already");
        self.create(manifest::NAME).and_then(|file| write_behind(file, &[manifest])).context("writing the manifest")?;

        let mut files: Vec<_> = self.written().iter().map(|(chunk, _)| self.path.join(&*chunk.name())).collect();
        files.push(self.path.join(manifest::NAME));
        parallel::map(SYNCING_THREADS, &files, || (), |(), file| carry_on(cancelled).and_then(|()| sync(file)))?;
        // Only now, so that not even a power cut leaves a torn file in the pool.
        self.enter_pool()?;
        self.directory.sync_all().context("syncing the snapshot's directory")?;

        carry_on(cancelled)?;
        fs::rename(&self.path, &target).with_context(|| format!("making {}", target.display()))?;
        self.published = true;
        sync(&self.namespace.snapshots()).inspect_err(|_| drop(self.namespace.remove(id)))?;
        Ok(target)
    }

    /// What enters the pool stays counted, and `drop` releases the rest.
    fn enter_pool(&self) -> Result<()> {
        const SPARE: &str = "spare";
        let mut written = self.written();
        for index in (0..written.len()).rev() {
            let name = &*written[index].0.name();
            match linkat(&self.directory, name, &self.pool, name, AtFlags::empty()) {
                Ok(()) => drop(written.swap_remove(index)),
                // Another draft was first. Its copy takes the place of this one, if it can have one more link.
                Err(Errno::EXIST) => {
                    if linkat(&self.pool, name, &self.directory, SPARE, AtFlags::empty()).is_ok() {
                        renameat(&self.directory, SPARE, &self.directory, name).map_err(io::Error::from)?;
                    }
                }
                Err(error) => return Err(io::Error::from(error)).context("adding a chunk to the pool"),
            }
        }
        Ok(())
    }

    fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(&self.directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn written(&self) -> MutexGuard<'_, Vec<(Chunk, u64)>> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.published {
            // What cannot be removed now goes when the store is next opened.
            let _ = self.namespace.discard(&self.path);
        }
        self.namespace.account().release(self.added_bytes());
    }
}

/// Has the disk start on the file at once, so that little is left to wait for in the commit.
fn write_behind(mut file: File, pieces: &[&[u8]]) -> io::Result<()> {
    pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
}
