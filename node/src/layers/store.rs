//! The converted layers on disk.
//!
//! Each has a folder, named by its id, with the file and a link to the directory that it came from. Whoever
//! uses the file has it with a shared `flock`, which follows the descriptor into monitors and their clones. So
//! the kernel knows what is in use, even after this daemon restarts. The file's mtime is its last use.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tiffin_proto::Fd;
use tiffin_proto::monitor::Layer;
use tiffin_store::Budget;
use tokio::task::spawn_blocking;

const IMAGE: &str = "layer.erofs";
const SOURCE: &str = "source";
/// Where EROFS has its random UUID.
const UUID_OFFSET: u64 = 1024 + 48;

pub struct Store {
    directory: PathBuf,
}

/// The place for one directory's layer.
#[derive(Clone)]
pub struct Entry {
    pub id: String,
    pub source: PathBuf,
    folder: PathBuf,
}

impl Store {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub fn entry(&self, source: &Path) -> Result<Entry> {
        let id = identify(source)?;
        Ok(Entry { folder: self.directory.join(&id), id, source: source.into() })
    }

    pub fn find(&self, layer_id: &str) -> Option<Layer> {
        let id = layer_id.split_once('-').filter(|(id, _)| hex::decode(id).is_ok())?.0;
        let entry = Entry { folder: self.directory.join(id), id: id.into(), source: PathBuf::new() };
        entry.layer().ok().filter(|layer| layer.id == layer_id)
    }

    /// Of the unused layers, keeps those that were used last and fit. Gives the room that is left.
    pub fn collect(&self, budget: Budget, is_converting: impl Fn(&str) -> bool) -> Result<u64> {
        let mut unused = Vec::new();
        for folder in fs::read_dir(&self.directory)? {
            let folder = folder?;
            let (id, folder) = (folder.file_name(), folder.path());
            if is_converting(&id.to_string_lossy()) {
                continue;
            }
            let is_current = fs::read_link(folder.join(SOURCE)).is_ok_and(|to| identify(&to).is_ok_and(|it| *it == id));
            if !is_current || !folder.join(IMAGE).exists() {
                remove(&folder)?;
                continue;
            }
            let file = File::open(folder.join(IMAGE))?;
            match file.try_lock() {
                Ok(()) => unused.push((file.metadata()?, folder)),
                Err(TryLockError::WouldBlock) => mark_used(&file),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        unused.sort_by_key(|(file, _)| Reverse(file.modified().ok()));
        let mut room = budget.allowance(&self.directory, unused.iter().map(|(file, _)| file.len()).sum())?;
        for (file, folder) in unused {
            match room.checked_sub(file.len()) {
                Some(left) => room = left,
                None => remove(&folder)?,
            }
        }
        Ok(room)
    }
}

impl Entry {
    pub fn exists(&self) -> bool {
        self.folder.join(IMAGE).exists()
    }

    /// Another conversion of the same directory has other bytes, and so another id.
    pub fn layer(&self) -> Result<Layer> {
        let (file, mut uuid) = (self.open()?, [0; 16]);
        file.read_exact_at(&mut uuid, UUID_OFFSET)?;
        Ok(Layer { id: format!("{}-{}", self.id, hex::encode(uuid)), file: Fd::new(file) })
    }

    /// Read-only, which is what keeps a guest from writing to it.
    fn open(&self) -> Result<File> {
        let file = File::open(self.folder.join(IMAGE))?;
        file.lock_shared()?;
        mark_used(&file);
        Ok(file)
    }

    /// Gives the file to convert into.
    pub fn begin(&self) -> Result<NamedTempFile> {
        // What an interrupted conversion left.
        let _ = remove(&self.folder);
        fs::create_dir(&self.folder)?;
        symlink(&self.source, self.folder.join(SOURCE))?;
        Ok(NamedTempFile::new_in(&self.folder)?)
    }

    /// The file gets its name only once it is whole and on disk.
    pub async fn finish(&self, partial: NamedTempFile) -> Result<File> {
        let partial = spawn_blocking(|| partial.as_file().sync_all().map(|()| partial)).await??;
        ensure!(identify(&self.source)? == self.id, "the directory was replaced meanwhile");
        partial.persist(self.folder.join(IMAGE))?;
        self.open()
    }
}

/// A snapshot never changes, but a new one may take its path, and even its inode.
fn identify(source: &Path) -> Result<String> {
    let metadata = fs::metadata(source)?;
    ensure!(source.is_absolute() && metadata.is_dir(), "it is not the absolute path of a directory");
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    let digest = Sha256::new()
        .chain_update(metadata.ino().to_le_bytes())
        .chain_update(born.as_nanos().to_le_bytes())
        .chain_update(source.as_os_str().as_encoded_bytes());
    Ok(hex::encode(&digest.finalize()[..16]))
}

/// No pod should fail for this, as on a full disk.
fn mark_used(file: &File) {
    let _ = file.set_modified(SystemTime::now());
}

/// Freeing a large file is slow, and happens at its last close. That is left to another thread.
fn remove(folder: &Path) -> Result<()> {
    let file = File::open(folder.join(IMAGE));
    fs::remove_dir_all(folder)?;
    spawn_blocking(|| drop(file));
    Ok(())
}
