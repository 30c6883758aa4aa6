//! One namespace's directory: its pool of chunks, its snapshots, and those on their way in or out.
//!
//! Snapshots and drafts hold hard links to their chunks, so a file of the pool that has one link is garbage.

use std::fs::{self, DirBuilder, DirEntry, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::budget::{Account, on_disk};
use crate::chunk::Chunk;

const POOL: &str = "chunks";
const SNAPSHOTS: &str = "snapshots";
const SCRATCH: &str = "scratch";
const REMOVED: &str = "removed";
/// In the order in which a snapshot's files arrive, so that a check for emptiness cannot miss one that moves.
const DIRECTORIES: [&str; 4] = [SCRATCH, SNAPSHOTS, REMOVED, POOL];

pub const PRIVATE: u32 = 0o700;

/// What all namespaces share.
pub struct Root {
    pub path: PathBuf,
    pub account: Account,
    /// The number of the last scratch directory. It is locked to make one, and to remove an empty namespace.
    pub last_scratch: Mutex<u64>,
}

#[derive(Clone)]
pub struct Namespace {
    root: Arc<Root>,
    path: PathBuf,
}

impl Namespace {
    pub fn new(root: &Arc<Root>, name: &str) -> Result<Self> {
        Ok(Self { root: root.clone(), path: root.path.join(escape(name)?) })
    }

    pub fn account(&self) -> &Account {
        &self.root.account
    }

    pub fn pool(&self) -> PathBuf {
        self.path.join(POOL)
    }

    pub fn snapshots(&self) -> PathBuf {
        self.path.join(SNAPSHOTS)
    }

    pub fn snapshot(&self, id: &str) -> Result<PathBuf> {
        Ok(self.snapshots().join(escape(id)?))
    }

    /// Makes a directory for a draft, and the namespace's own if need be.
    pub fn make_scratch(&self) -> Result<PathBuf> {
        let mut last = self.lock();
        *last += 1;
        let path = self.path.join(SCRATCH).join(last.to_string());
        self.complete()?;
        make_directory(&path)?;
        Ok(path)
    }

    fn complete(&self) -> Result<()> {
        let directories = DIRECTORIES.map(|name| self.path.join(name));
        if directories.iter().all(|directory| directory.exists()) {
            return Ok(());
        }
        directories.iter().try_for_each(|directory| make_directory(directory))?;
        sync(&self.path)?;
        sync(&self.root.path)
    }

    /// Takes no new block, so it works on a full disk.
    pub fn remove(&self, id: &str) -> Result<()> {
        let (snapshot, lock) = (self.snapshot(id)?, self.lock());
        let Some(directory) = if_found(File::open(&snapshot))? else { return Ok(()) };
        // Pinned until the rename is durable, or a power cut could bring the snapshot back without its chunks.
        directory.lock_shared()?;
        self.complete()?;
        fs::rename(snapshot, self.path.join(REMOVED).join(directory.metadata()?.ino().to_string()))?;
        drop(lock);
        sync(&self.snapshots())?;
        // Closing it would not do while another thread starts a process, which has it open for a moment.
        directory.unlock()?;
        self.collect()
    }

    /// Removes a scratch directory, and the chunks that only it held.
    pub fn discard(&self, scratch: &Path) -> Result<()> {
        if_found(fs::remove_dir_all(scratch))?;
        self.collect()
    }

    /// Counts the pool, and clears away what a killed process left. Nothing else may use the store yet.
    pub fn recover(&self) -> Result<()> {
        for entry in entries(&self.pool())? {
            self.account().count(on_disk(entry.metadata()?.len()));
        }
        for entry in entries(&self.path.join(SCRATCH))? {
            fs::remove_dir_all(entry.path())?;
        }
        self.collect()
    }

    /// A draft may link a file between the look and the removal. It then keeps it, and only the sharing is lost.
    pub fn collect(&self) -> Result<()> {
        for entry in entries(&self.path.join(REMOVED))? {
            if let Some(_unpinned) = if_found(File::open(entry.path()))?.filter(|it| it.try_lock().is_ok()) {
                if_found(fs::remove_dir_all(entry.path()))?;
            }
        }
        for entry in entries(&self.pool())? {
            if let Some(file) = if_found(entry.metadata())?.filter(|file| file.nlink() == 1) {
                self.unpool(&entry.path(), &file)?;
            }
        }
        let _lock = self.lock();
        for name in DIRECTORIES {
            if if_found(fs::read_dir(self.path.join(name)))?.is_some_and(|mut entries| entries.next().is_some()) {
                return Ok(());
            }
        }
        if_found(fs::remove_dir_all(&self.path))?;
        Ok(())
    }

    /// Takes a damaged file out of the pool, unless a sound one has its place there already.
    pub fn evict(&self, chunk: Chunk, damaged: &File) -> Result<()> {
        let (path, damaged) = (self.pool().join(&*chunk.name()), damaged.metadata()?);
        if if_found(fs::metadata(&path))?.is_some_and(|pooled| pooled.ino() == damaged.ino()) {
            self.unpool(&path, &damaged)?;
        }
        Ok(())
    }

    fn unpool(&self, path: &Path, file: &Metadata) -> Result<()> {
        if if_found(fs::remove_file(path)).with_context(|| format!("removing {}", path.display()))?.is_some() {
            self.account().release(on_disk(file.len()));
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, u64> {
        self.root.last_scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The namespaces or ids that have a directory here. Others, such as `lost+found`, are not the store's.
pub fn names(directory: &Path) -> Result<Vec<String>> {
    let directories = entries(directory)?.into_iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(directories.filter_map(|entry| unescape(entry.file_name().to_str()?)).collect())
}

pub fn make_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(path).with_context(|| format!("making {}", path.display()))
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).with_context(|| format!("syncing {}", path.display()))
}

pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn entries(directory: &Path) -> Result<Vec<DirEntry>> {
    let entries = if_found(fs::read_dir(directory).and_then(Iterator::collect));
    Ok(entries.with_context(|| format!("listing {}", directory.display()))?.unwrap_or_default())
}

/// Any text as a file name that gives it back.
fn escape(text: &str) -> Result<String> {
    let escape = |byte: u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let name: String = if text.is_empty() { "%".into() } else { text.bytes().map(escape).collect() };
    ensure!(name.len() <= 255, "{text:?} is too long for the name of a snapshot or namespace");
    Ok(name)
}

fn unescape(name: &str) -> Option<String> {
    let mut pieces = name.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces.filter(|piece| !piece.is_empty()) {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok().filter(|text| escape(text).is_ok_and(|escaped| escaped == name))
}
