//! What programs expect of a file system.

use std::fs::{self, File};
use std::io::Write;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nix::sys::mman::{MapFlags, MsFlags, ProtFlags, mmap, msync, munmap};
use rustix::fs::{self as calls, CWD, FallocateFlags, RenameFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;

use crate::world::{WRITABLE, World, eventually};

const AS_USER: &str = "setpriv --reuid 1000 --regid 1001 --groups 2000 sh -ec";

#[test]
fn names_are_made_moved_and_removed() {
    let world = World::new().mounted();
    world.sh("cd guest/data; mkdir -p a/b; echo one >a/b/f; ln a/b/f hard; ln -s ../hard a/soft; mkfifo pipe");
    assert_eq!(world.sh("cd guest/data/a/b; mv ../../a ../../c; echo two >>f; cat ../soft"), "one\ntwo");
    assert_eq!(world.sh("cd guest/data; stat -c '%h %i' hard c/b/f | uniq | cut -c1"), "2");
    assert_eq!(world.sh("cd guest/data; rm c/b/f; cat hard; echo through >pipe & cat pipe"), "one\ntwo\nthrough");
    world.refuses("rmdir guest/data/c", "not empty");
    calls::renameat_with(CWD, world.path("guest/data/c"), CWD, world.path("guest/data/hard"), RenameFlags::EXCHANGE)
        .unwrap();
    let list = "find . -printf '%p %y %l\n' | sort";
    assert_eq!(
        world.sh(&format!("cd host; {list}")),
        ". d \n./c f \n./hard d \n./hard/b d \n./hard/soft l ../hard\n./pipe p"
    );
    assert_eq!(world.sh(&format!("cd guest/data; {list}")), world.sh(&format!("cd host; {list}")));
    assert_eq!(world.sh("rm -r guest/data/*; ls -A host; ls guest"), "data");
}

#[test]
fn a_tree_may_be_deeper_than_the_longest_path() {
    let world = World::new().mounted();
    let name = "d".repeat(200);
    world.sh(&format!("cd guest/data; for _ in $(seq 40); do mkdir {name}; cd -P {name}; done; echo deep >file"));
    assert_eq!(world.sh("find guest/data -name file -printf %s; rm -r guest/data/*; ls host"), "5");
}

#[test]
fn a_file_stays_open_without_a_name() {
    let world = World::new().mounted();
    let path = world.path("guest/data/file");
    let mut file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, "another").unwrap();
    file.write_all(b"nameless").unwrap();
    file.set_len(4).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o600)).unwrap();
    let metadata = file.metadata().unwrap();
    assert_eq!((metadata.len(), metadata.nlink(), metadata.mode()), (4, 0, 0o100600));
    let again = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert_eq!((fs::read(again).unwrap(), world.read("host/file")), (b"name".into(), "another".into()));
}

#[test]
fn contents_holes_times_and_attributes_reach_the_host() {
    let world = World::new().mounted();
    world.sh("head -c 20000001 /dev/urandom >noise; cat noise | dd bs=3M iflag=fullblock of=guest/data/a conv=fsync");
    world.sh("cp guest/data/a guest/data/b; cmp noise host/b; cmp noise guest/data/b; touch -d @-5.25 guest/data/b");
    assert_eq!(world.sh("stat -c %.2Y host/b guest/data/b | uniq"), "-5.25");
    assert_eq!(world.sh("stat -fc '%b %S %c' host guest/data | uniq | wc -l"), "1");

    let (guest, host) = (world.path("guest/data/a"), world.path("host/a"));
    let file = File::options().write(true).open(&guest).unwrap();
    calls::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1 << 20, 1 << 20).unwrap();
    assert_eq!(calls::seek(&file, SeekFrom::Hole(0)), Ok(1 << 20));
    assert_eq!(calls::seek(&file, SeekFrom::Data(1 << 20)), Ok(2 << 20));

    calls::setxattr(&guest, "user.colour", b"red", XattrFlags::CREATE).unwrap();
    calls::setxattr(&host, "trusted.label", b"host", XattrFlags::CREATE).unwrap();
    let mut bytes = [0; 12];
    assert_eq!((calls::getxattr(&host, "user.colour", &mut bytes), &bytes[..3]), (Ok(3), &b"red"[..]));
    assert_eq!((calls::listxattr(&guest, &mut bytes), &bytes), (Ok(12), b"user.colour\0"));
    assert_eq!(calls::getxattr(&guest, "user.colour", &mut bytes[..2]), Err(Errno::RANGE));
    assert_eq!(calls::removexattr(&guest, "trusted.label"), Err(Errno::OPNOTSUPP));
    calls::removexattr(&guest, "user.colour").unwrap();
    assert_eq!(calls::getxattr(&guest, "user.colour", &mut bytes), Err(Errno::NODATA));
}

#[test]
fn v4_a_shared_mapping_of_a_file_open_for_appending_does_not_grow_it() {
    let world = World::new().mounted();
    fs::write(world.path("host/file"), [b'.'; 1024]).unwrap();
    let file = File::options().read(true).append(true).open(world.path("guest/data/file")).unwrap();
    let (length, access) = (NonZero::new(1024).unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new, is written within its length, and is gone at the end of the block.
    unsafe {
        let mapping = mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0).unwrap();
        mapping.cast().write(*b"mapped");
        msync(mapping, length.get(), MsFlags::MS_SYNC).unwrap();
        munmap(mapping, length.get()).unwrap();
    }
    assert_eq!(world.read("host/file"), format!("{:.<1024}", "mapped"));
}

#[test]
fn appends_of_the_host_and_the_guest_are_all_kept() {
    let world = World::new().mounted();
    world.sh("exec 3>>guest/data/log; echo a >&3; echo b >>host/log; echo c >&3");
    assert_eq!(world.read("host/log"), "a\nb\nc\n");
}

#[test]
fn files_belong_to_their_maker_or_to_a_setgid_directory() {
    let world = World::new().mounted();
    world.sh("mkdir -m 2770 host/team; chgrp 2000 host/team; mkdir -m 1777 host/open; mkdir -m 770 host/closed");
    world.sh(&format!("{AS_USER} 'umask 027; cd guest/data; touch team/f open/f; mkdir team/d; ln -s f team/l'"));
    let owners = world.sh("cd host; stat -c '%u:%g %a' team/f team/d team/l open/f");
    assert_eq!(owners, "1000:2000 640\n1000:2000 2750\n1000:2000 777\n1000:1001 640");
    world.refuses(&format!("{AS_USER} 'touch guest/data/closed/f'"), "Permission denied");
    world.sh(&format!(
        "{AS_USER} 'cd guest/data; chgrp 2000 open/f; chmod 2755 open/f; chmod 4755 team/f; echo >>team/f'"
    ));
    world.sh("chown -h 7:8 guest/data/team/l");
    assert_eq!(world.sh("cd host; stat -c '%u:%g %a' open/f team/f team/l"), "1000:2000 2755\n1000:2000 755\n7:8 777");
}

/// As on an export that squashes root, only users and groups count.
#[test]
fn a_user_gets_by_where_root_has_no_powers() {
    let mut world = World::under("setpriv --bounding-set -dac_override,-fowner,-chown").mounted();
    world.sh("mkdir -m 2770 host/team; chown 3000:2000 host/team; mkdir -m 700 host/private; chown 3000 host/private");
    let work = "cd guest/data/team; mkdir -m 700 d; echo text >d/f; chmod 600 d/f; mv d e; cat e/f; ls e";
    assert_eq!(world.sh(&format!("{AS_USER} '{work}'")), "text\nf");
    world.refuses("ls guest/data/private", "Permission denied");

    world.inherit(world.save()).unwrap();
    world.share("data", "host", WRITABLE).unwrap();
    assert_eq!(world.sh(&format!("{AS_USER} 'cd guest/data/team; cat e/f; rm -r e'")), "text");
}

#[test]
fn an_open_sees_what_the_host_wrote_just_before() {
    let world = World::new().mounted();
    let (host, staged) = (world.path("host/file"), world.path("host/staged"));
    assert!(!world.path("guest/data/file").exists());
    for text in ["short", "other", "somewhat longer", ""] {
        // The guest now has fresh attributes, which it would go by for a second.
        let _ = fs::metadata(world.path("guest/data/file"));
        fs::write(&host, text).unwrap();
        assert_eq!(world.read("guest/data/file"), text);
        let _held = File::open(world.path("guest/data/file")).unwrap();
        fs::write(&staged, text.to_uppercase()).and_then(|()| fs::rename(&staged, &host)).unwrap();
        assert_eq!(world.read("guest/data/file"), text.to_uppercase());
    }
    fs::remove_file(&host).unwrap();
    assert_eq!(File::open(world.path("guest/data/file")).unwrap_err().kind(), std::io::ErrorKind::NotFound);
}

#[test]
fn a_file_that_is_held_open_shows_the_hosts_changes_soon() {
    let world = World::new().mounted();
    world.sh("printf old >host/file; touch -d @1 host/file");
    let file = File::open(world.path("guest/data/file")).unwrap();
    let holds = |text: &[u8; 3]| {
        let mut bytes = [0; 3];
        file.read_exact_at(&mut bytes, 0).is_ok() && bytes == *text
    };
    assert!(holds(b"old"));
    fs::write(world.path("host/file"), "new").unwrap();
    eventually(|| holds(b"new"));
}

#[test]
fn v2_more_files_than_the_tables_hold_cost_no_descriptors_and_no_mounts() {
    const FILES: usize = 100_000;
    let world = World::under("prlimit --nofile=64").mounted();
    world.sh(
        "mkdir host/many; mount -t tmpfs many host/many; mkdir host/many/all; echo >host/many/point; echo inner >over",
    );
    (0..FILES).for_each(|n| drop(File::create(world.path(&format!("host/many/all/{n}"))).unwrap()));
    world.share("many", "host/many", WRITABLE).unwrap();
    world.sh("mount --bind over guest/many/point; echo early >guest/many/early");

    assert_eq!(world.sh("ls -f guest/many/all | sort -u | wc -l"), (FILES + 2).to_string());
    assert!(fs::read_dir(world.of_process("fd")).unwrap().count() < 10);
    assert!(calls::fstat(world.save()).unwrap().st_size < 70 * 65_536, "the table of nodes is not bounded");
    assert_eq!(world.sh("ls guest/many >/dev/null; cat guest/many/point guest/many/early"), "inner\nearly");

    let open = Vec::from_iter((0..64).map_while(|n| File::open(world.path(&format!("guest/many/all/{n}"))).ok()));
    assert_eq!(open.len(), 32);
    world.sh("rm guest/many/early");
}
