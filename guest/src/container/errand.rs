//! Work on a container's files, by a process of that container that runs no program.

use std::fs::{self, DirEntry, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use nix::errno::Errno;
use serde::Serializer;
use serde_json::{Value, json};
use tiffin_proto::guest::Errand;

pub fn run(errand: Errand, path: &Path) -> ! {
    let mut output = BufWriter::new(io::stdout());
    let done = match errand {
        Errand::Read => read(path, &mut output),
        Errand::Write => write(path, io::stdin().lock()),
        Errand::List => list(path, &mut output),
        Errand::Find => path.metadata().map(drop),
    };
    let code = done.and_then(|()| output.flush()).map_or_else(
        |error| {
            eprint!("{path:?}: {error}");
            error.raw_os_error().unwrap_or(libc::EIO)
        },
        |()| 0,
    );
    // SAFETY: ends the process at once, and touches no memory.
    unsafe { libc::_exit(code) }
}

/// A pipe or a device might never end.
fn read(path: &Path, output: &mut impl Write) -> io::Result<()> {
    match path.metadata()? {
        file if file.is_file() => io::copy(&mut File::open(path)?, output).map(drop),
        file if file.is_dir() => Err(Errno::EISDIR.into()),
        _ => Err(Errno::EINVAL.into()),
    }
}

fn write(path: &Path, mut pieces: impl Read) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    path.parent().map(fs::create_dir_all).transpose()?;
    let partial = path.with_file_name(format!(".tiffin-upload-{}", std::process::id()));
    let mut file = File::create_new(&partial)?;
    let mut fill = || {
        if let Ok(old) = path.metadata() {
            nix::unistd::eaccess(&path, nix::unistd::AccessFlags::W_OK)?;
            // Only root can keep another user's file theirs.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        loop {
            let mut length = [0; size_of::<u32>()];
            pieces.read_exact(&mut length)?;
            match u32::from_le_bytes(length) {
                0 => return fs::rename(&partial, &path),
                length => io::copy(&mut pieces.by_ref().take(length.into()), &mut file)?,
            };
        }
    };
    fill().inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn list(path: &Path, output: &mut impl Write) -> io::Result<()> {
    let entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    Ok(serde_json::Serializer::new(output).collect_seq(entries.iter().filter_map(describe))?)
}

/// A link stands for its target, if it has one. An entry may have gone meanwhile.
fn describe(entry: &DirEntry) -> Option<Value> {
    let file = entry.path().metadata().or_else(|_| entry.metadata()).ok()?;
    Some(json!({
        "name": entry.file_name().to_string_lossy(),
        "size": file.len(),
        "type": if file.is_dir() { "directory" } else { "file" },
        "mod_time": file.mtime() as f64 + file.mtime_nsec() as f64 / 1e9,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all() {
        let directory = tempfile::tempdir().unwrap();
        let (path, pieces) = (directory.path().join("new/file"), b"\x02\0\0\0ab\x01\0\0\0c\0\0\0\0");
        write(&path, &b"\x03\0\0\0old\0\0\0\0"[..]).unwrap();
        for length in 0..pieces.len() {
            assert!(write(&path, &pieces[..length]).is_err());
            assert_eq!(fs::read(&path).unwrap(), b"old");
        }
        write(&path, &pieces[..]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"abc");
        assert_eq!(fs::read_dir(directory.path().join("new")).unwrap().count(), 1);
    }
}
