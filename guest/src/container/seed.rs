//! An image's `VOLUME` starts as a copy of what the image has there.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

/// `inside` is a path as the container would see it, whose root is `rootfs`.
pub fn copy(rootfs: &Path, inside: &Path, to: &Path) -> io::Result<()> {
    let how = OpenHow::new().flags(OFlag::O_DIRECTORY | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    match openat2(fs::File::open(rootfs)?, inside, how) {
        Err(Errno::ENOENT) => fs::create_dir(to),
        directory => {
            let directory = directory?;
            copy_tree(Path::new(&format!("/proc/self/fd/{}/", directory.as_raw_fd())), to)
        }
    }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
        return lchown(to, Some(metadata.uid()), Some(metadata.gid()));
    } else if metadata.is_dir() {
        fs::create_dir(to)?;
        for name in fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()? {
            copy_tree(&from.join(&name), &to.join(name))?;
        }
    } else if metadata.is_file() {
        fs::copy(from, to)?;
    } else {
        let mode = nix::sys::stat::SFlag::from_bits_truncate(metadata.mode());
        nix::sys::stat::mknod(to, mode, nix::sys::stat::Mode::empty(), metadata.rdev())?;
    }
    lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(to, metadata.permissions())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_volume_is_found_by_the_images_own_links_and_copied_whole() {
        let [root, disk] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir_all(root.path().join("srv/data/inner")).unwrap();
        fs::write(root.path().join("srv/data/inner/file"), "seed").unwrap();
        fs::set_permissions(root.path().join("srv/data"), fs::Permissions::from_mode(0o2750)).unwrap();
        symlink("inner/file", root.path().join("srv/data/link")).unwrap();
        symlink("/srv/data", root.path().join("data")).unwrap();

        let [full, empty] = ["full", "empty"].map(|name| disk.path().join(name));
        copy(root.path(), Path::new("/data"), &full).unwrap();
        copy(root.path(), Path::new("/etc"), &empty).unwrap();
        assert_eq!(fs::read_to_string(full.join("link")).unwrap(), "seed");
        assert_eq!(fs::metadata(&full).unwrap().mode() & 0o7777, 0o2750);
        assert_eq!(fs::read_dir(empty).unwrap().count(), 0);
    }
}
