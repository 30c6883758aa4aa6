//! A guest that goes on with a new server.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags, openat};
use tiffin_proto::Fd;

use crate::world::{READ_ONLY, WRITABLE, World, eventually};

fn hold(world: &World, name: &str) -> File {
    File::options().read(true).write(true).open(world.path("guest/data").join(name)).unwrap()
}

fn is_stale(mut file: &File) -> bool {
    file.write(b"!").is_err_and(|error| error.kind() == std::io::ErrorKind::StaleNetworkFileHandle)
}

#[test]
fn s9_open_files_go_on_and_those_deleted_or_replaced_fail_alone() {
    let mut world = World::new().mounted();
    world.sh("cd guest/data; mkdir old; for name in a b c; do echo ...... >old/$name; done");
    let [mut a, b, c] = ["old/a", "old/b", "old/c"].map(|name| hold(&world, name));
    a.write_all(b"one").unwrap();
    world.sh("mv guest/data/old guest/data/new");
    let state = world.save();
    world.sh("cd host/new; rm b; echo other >next; mv next c");

    for _ in 0..2 {
        world.inherit(state.clone()).unwrap();
        assert!(is_stale(&a), "the share has not arrived");
    }
    world.refuses("ls guest/data", "No such file");
    // A clone of a clone that never got the share.
    world.inherit(world.save()).unwrap();
    world.share("data", "host", WRITABLE).unwrap();
    a.write_all(b"two").unwrap();
    assert!(is_stale(&b) && is_stale(&c));
    assert_eq!(world.sh("cat host/new/* guest/data/new/c"), "onetwo\nother\nother");
}

#[test]
fn a_clone_may_get_another_directory_and_fewer_rights() {
    let mut world = World::new().mounted();
    world.sh("mkdir host/d; for name in a b c; do echo source >host/d/$name; done; touch -d @1 host/d/a");
    let [mut a, b, c] = ["d/a", "d/b", "d/c"].map(|name| hold(&world, name));
    let directory = File::open(world.path("guest/data/d")).unwrap();
    a.read_exact(&mut [0; 2]).unwrap();
    world.sh("mkdir -p copy/d; echo copied >copy/d/a; mkfifo copy/d/b; ln -s ../../host/d/c copy/d/c");

    world.inherit(world.save()).unwrap();
    world.share("data", "copy", READ_ONLY).unwrap();
    let mut text = [0; 6];
    eventually(|| a.read_exact_at(&mut text, 0).is_ok() && text == *b"copied");
    assert_eq!(a.write(b"!").unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);

    world.share("data", "copy", WRITABLE).unwrap();
    a.write_all(b"PI").unwrap();
    assert!(is_stale(&b) && is_stale(&c));
    openat(&directory, "made", OFlags::CREATE, Mode::RUSR).unwrap();
    assert_eq!(world.sh("cat copy/d/a; ls copy/d | xargs; cat host/d/* | uniq"), "coPIed\na b c made\nsource");
}

#[test]
fn a_damaged_state_is_refused_or_harmless() {
    let mut world = World::new().mounted();
    world.sh("mkdir -p guest/data/a/b; touch guest/data/a/b/file");
    let _held = hold(&world, "a/b/file");
    let state: File = world.save().into_inner().unwrap();
    let mut good = vec![0; state.metadata().unwrap().len() as usize];
    state.read_exact_at(&mut good, 0).unwrap();
    let mut inherit = |bytes: &[u8]| {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        world.inherit(Fd::new(file)).map_err(|error| format!("{error:#}"))?;
        world.share("data", "host", WRITABLE).unwrap();
        world.share("data", "host/a", WRITABLE).unwrap();
        Ok::<_, String>(())
    };
    assert_eq!(inherit(&good), Ok(()));
    assert!(inherit(b"tiffin-files 2\n").unwrap_err().contains("unknown version"));
    let mut rng = fastrand::Rng::with_seed(1);
    let refused = (0..100).filter_map(|_| {
        let mut bytes = good.clone();
        bytes[rng.usize(15..good.len())] = rng.u8(..);
        inherit(&bytes).err().inspect(|error| assert!(error.contains("is damaged"), "{error}"))
    });
    assert!((10..90).contains(&refused.count()));
}
