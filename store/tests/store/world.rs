//! What the tests share.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use fastrand::Rng;
use tempfile::TempDir;
use tiffin_proto::monitor::Size;
use tiffin_proto::node::{Declared, PodRef};
use tiffin_proto::shim::{Inheritance, Record};
use tiffin_store::{Budget, Contents, Description, Like, Machine, Reader, Snapshot, Store};

pub const PAGE: usize = tiffin_store::PAGE as usize;
pub const MIB: usize = 1 << 20;
pub const AMPLE: Budget = Budget { bytes: u64::MAX, percent_to_leave_free: 0 };
pub const TEAM: &str = "team";

/// An archive's entries: names and contents.
pub type Entries = Vec<(String, Vec<u8>)>;

pub struct World {
    pub store: Store,
    pub root: TempDir,
}

impl World {
    pub fn new() -> Result<Self> {
        Self::with(AMPLE)
    }

    /// In memory, where thousands of syncs cost nothing.
    pub fn with(budget: Budget) -> Result<Self> {
        let root = tempfile::tempdir_in("/dev/shm")?;
        Ok(Self { store: Store::open(root.path(), budget)?, root })
    }

    pub fn directory(&self, id: &str) -> PathBuf {
        self.root.path().join(TEAM).join("snapshots").join(id)
    }

    pub fn pool(&self) -> Result<Vec<PathBuf>> {
        files(&self.root.path().join(TEAM).join("chunks"))
    }

    pub fn get(&self, id: &str) -> Result<Snapshot> {
        self.store.get(TEAM, id)?.context("no such snapshot")
    }

    pub fn save(&self, id: &str, memory: &[u8], like: Option<Like>) -> Result<Snapshot> {
        save(&self.store, TEAM, id, memory, like)
    }

    pub fn export(&self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        let mut archive = Vec::new();
        self.store.export(snapshot, &mut archive, Default::default())?;
        Ok(archive)
    }

    pub fn import(&self, id: &str, archive: impl Read) -> Result<Snapshot> {
        let (draft, description) = self.store.import(TEAM, archive, Default::default())?;
        draft.commit(id, description)
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(files(self.root.path())?.is_empty())
    }

    /// No draft is left, and the pool has exactly the files that the snapshots have.
    pub fn assert_tidy(&self) -> Result<()> {
        let mut linked = Vec::new();
        for (_, id) in self.store.list()? {
            linked.extend(files(&self.directory(&id))?.into_iter().filter(|file| !file.ends_with("manifest")));
        }
        if linked.is_empty() {
            assert!(self.is_empty()?);
            return Ok(());
        }
        let inodes = |files: Vec<PathBuf>| -> Result<BTreeMap<_, _>> {
            files.iter().map(|file| Ok((file.metadata()?.ino(), file.file_name().unwrap().to_owned()))).collect()
        };
        assert_eq!(inodes(self.pool()?)?, inodes(linked)?);
        assert_eq!(files(&self.root.path().join(TEAM).join("scratch"))?, [] as [PathBuf; 0]);
        Ok(())
    }
}

pub fn save(store: &Store, namespace: &str, id: &str, memory: &[u8], like: Option<Like>) -> Result<Snapshot> {
    let mut draft = store.begin(namespace, Default::default())?;
    let bytes = memory.len() as u64;
    draft.add("memory", Contents { source: &memory, bytes, data: &[0..bytes], like })?;
    draft.commit(id, description())
}

pub fn unpack(snapshot: &Snapshot, name: &str) -> Result<Vec<u8>> {
    snapshot.verify()?;
    let mut bytes = vec![1; snapshot.part(name).context("no such part")?.bytes() as usize];
    read_at(&mut Reader::open(snapshot.pin()?)?, name, &mut bytes, 0).map(|()| bytes)
}

pub fn read_at(reader: &mut Reader, name: &str, buffer: &mut [u8], offset: u64) -> Result<()> {
    let index = reader.parts().iter().position(|(its, _)| its == name).context("no such part")?;
    reader.read_at(index, buffer, offset)
}

pub fn files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Bytes that compress to about half.
pub fn prose(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = noise(seed, length);
    bytes.chunks_exact_mut(64).for_each(|line| line[..32].fill(b' '));
    bytes
}

pub fn entries(archive: &[u8]) -> Result<Entries> {
    let mut entries = Entries::new();
    for entry in tar::Archive::new(archive).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        entries.push((entry.path()?.display().to_string(), bytes));
    }
    Ok(entries)
}

/// Takes names that a careful writer would refuse.
pub fn tar(entries: &Entries) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        archive.append(&header, &bytes[..])?;
    }
    Ok(archive.into_inner()?)
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("it worked, and should have failed with {words:?}") };
    let error = format!("{error:#}");
    assert!(words.iter().all(|word| error.contains(word)), "{error:?} lacks some of {words:?}");
}

pub fn description() -> Description {
    let declared = Declared { name: "app".into(), image: "busybox".into(), command: "c0ffee".into(), runs_once: false };
    let record = Record {
        declared: Some(declared.clone()),
        observed: declared,
        env: [("HOME".into(), 7)].into(),
        finished: false,
        message: b"bye".into(),
    };
    Description {
        pod: PodRef { namespace: TEAM.into(), name: "source".into(), uid: "1234".into() },
        template: Some(r#"{"spec":{}}"#.into()),
        taken_at: UNIX_EPOCH + Duration::new(1_800_000_000, 5),
        quiet: true,
        machine: Machine {
            size: Size { vcpus: 2, memory: 512 << 20 },
            boot_memory: 256 << 20,
            layers: vec!["base".into()],
            volumes: vec!["device".into()],
            disks: [("app".into(), 1)].into(),
            last_disk: 1,
        },
        inheritance: Inheritance {
            containers: vec![record],
            strays: vec!["debugger".into()],
            volumes: [("data".into(), true)].into(),
        },
    }
}
