//! Where things are, and build products keyed by their inputs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, io};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub fn checkout() -> PathBuf {
    env_path("TIFFIN_CHECKOUT").unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
}

pub fn root() -> PathBuf {
    env_path("TIFFIN_CACHE").unwrap_or_else(|| {
        let home = || env::home_dir().unwrap_or_default().join(".cache");
        env_path("XDG_CACHE_HOME").unwrap_or_else(home).join("tiffin")
    })
}

pub fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).and_then(|path| std::path::absolute(path).ok())
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Excludes other threads and processes from `name` until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let locks = root().join("locks");
    fs::create_dir_all(&locks).with_context(|| format!("cannot create {}", locks.display()))?;
    let file = File::create(locks.join(name))?;
    file.lock()?;
    Ok(file)
}

/// The directory that `build` fills for these inputs. It is built once, and appears whole or not at all.
pub fn product(name: &str, inputs: &[&str], build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let finished = root().join(format!("{name}-{}", &sha256(inputs.join("\0"))[..12]));
    let _lock = lock(name)?;
    if !finished.exists() {
        eprintln!("lab: building {name}");
        let start = Instant::now();
        let partial = root().join(format!("{name}.partial"));
        empty_dir(&partial)?;
        build(&partial).with_context(|| format!("cannot build {name}"))?;
        fs::rename(&partial, &finished)?;
        eprintln!("lab: built {name} in {} s", start.elapsed().as_secs());
    }
    Ok(finished)
}

pub fn empty_dir(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir_all(path),
    }
    .with_context(|| format!("cannot empty {}", path.display()))
}

/// Writes a file, with the directories above it.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    fs::read(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

/// The entries of a directory whose names pass the test, in order.
pub fn entries(dir: &Path, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        if wanted(&entry.file_name().to_string_lossy()) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}
