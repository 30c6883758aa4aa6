//! Makes a tree of files equal to the host's, in the order in which the kubelet changes one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use tiffin_proto::guest::{Access, Node};

/// The kubelet's name for a link that is about to replace another.
const NEXT_LINK: &str = "..data_tmp";

/// Touches only what differs, so that watchers hear of nothing else.
pub fn sync(path: &Path, node: &Node) -> io::Result<()> {
    let mut present = fs::symlink_metadata(path).ok();
    if present.take_if(|present| !is_same_kind(present, node)).is_some() {
        remove(path)?;
    }
    match node {
        Node::File(access, contents) => {
            // In place, since a mount of the file would not follow a rename.
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            if !present.as_ref().is_some_and(|present| holds(&file, present, contents)) {
                file.write_all_at(contents, 0)?;
                file.set_len(contents.len() as u64)?;
            }
            set_access(path, present.as_ref(), access)
        }
        Node::Symlink(target) if present.is_none() => symlink(target, path),
        Node::Symlink(target) if fs::read_link(path)? == *target => Ok(()),
        Node::Symlink(target) => {
            let next = path.with_file_name(NEXT_LINK);
            symlink(target, &next)?;
            fs::rename(next, path)
        }
        Node::Directory(access, children) => {
            if present.is_none() {
                fs::create_dir(path)?;
            }
            set_access(path, present.as_ref(), access)?;
            let (links, rest): (Vec<_>, _) = children.iter().partition(|(_, child)| matches!(child, Node::Symlink(_)));
            rest.into_iter().chain(links).try_for_each(|(name, child)| sync(&path.join(name), child))?;
            if present.is_some() {
                for entry in fs::read_dir(path)? {
                    let entry = entry?;
                    if !entry.file_name().to_str().is_some_and(|name| children.contains_key(name)) {
                        remove(&entry.path())?;
                    }
                }
            }
            Ok(())
        }
    }
}

pub fn remove(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

pub fn set_access(path: &Path, present: Option<&Metadata>, &Access { uid, gid, mode }: &Access) -> io::Result<()> {
    let mode = mode & 0o7777;
    if present.is_some_and(|present| (present.uid(), present.gid(), present.mode() & 0o7777) == (uid, gid, mode)) {
        return Ok(());
    }
    lchown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn is_same_kind(present: &Metadata, node: &Node) -> bool {
    match node {
        Node::File(..) => present.is_file(),
        Node::Directory(..) => present.is_dir(),
        Node::Symlink(_) => present.is_symlink(),
    }
}

fn holds(mut file: &File, present: &Metadata, contents: &[u8]) -> bool {
    let mut held = vec![0; contents.len()];
    present.len() == contents.len() as u64 && file.read_exact(&mut held).is_ok() && held == contents
}

#[cfg(test)]
mod tests {
    use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
    use nix::unistd::{getgid, getuid};

    use super::*;

    fn access(mode: u32) -> Access {
        Access { uid: getuid().as_raw(), gid: getgid().as_raw(), mode }
    }

    fn volume(stamp: &str, keys: &[(&str, &str)]) -> Node {
        let files = keys.iter().map(|&(key, value)| (key.into(), Node::File(access(0o640), value.into())));
        let links = keys.iter().map(|&(key, _)| (key.into(), Node::Symlink(format!("..data/{key}").into())));
        let data = [
            (stamp.into(), Node::Directory(access(0o755), files.collect())),
            ("..data".into(), Node::Symlink(stamp.into())),
        ];
        Node::Directory(access(0o755), links.chain(data).collect())
    }

    #[test]
    fn p8_an_update_is_one_swap_between_the_new_data_and_the_removals() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("volume");
        sync(&path, &volume("..1", &[("a", "old"), ("b", "gone")])).unwrap();
        let watch = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        watch
            .add_watch(&path, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE)
            .unwrap();

        sync(&path, &volume("..2", &[("a", "new")])).unwrap();
        let mut names: Vec<_> = watch.read_events().unwrap().into_iter().filter_map(|event| event.name).collect();
        names[3..].sort();
        assert_eq!(names, ["..2", NEXT_LINK, "..data", "..1", "b"]);
        assert_eq!(fs::read(path.join("a")).unwrap(), b"new");
        assert_eq!(fs::metadata(path.join("a")).unwrap().mode() & 0o7777, 0o640);

        sync(&path, &volume("..2", &[("a", "new")])).unwrap();
        assert!(watch.read_events().is_err(), "nothing changed");
    }

    #[test]
    fn a_file_is_rewritten_in_place() {
        let file = tempfile::NamedTempFile::new().unwrap();
        sync(file.path(), &Node::File(access(0o644), b"a long first line".into())).unwrap();
        sync(file.path(), &Node::File(access(0o644), b"short".into())).unwrap();
        assert_eq!(io::read_to_string(file.as_file()).unwrap(), "short");
    }
}
