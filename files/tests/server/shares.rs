//! What a share shows of the host, and what the server keeps of it.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use tiffin_files::control::{Call, Request};
use tiffin_files::{Options, ReadOnly, has_submounts};
use tiffin_proto::Fd;
use tiffin_proto::channel::{Channel, Reply};
use tokio::process::Command;
use tokio::time::timeout;

use crate::world::{PROGRAM, READ_ONLY, WRITABLE, World, eventually};

const FOLLOWING: Options = Options { follows_host_mounts: true, ..WRITABLE };

#[test]
fn a_single_file_is_a_share_too() {
    let world = World::new().mounted();
    world.sh("echo one >single");
    for options in [WRITABLE, FOLLOWING, FOLLOWING] {
        world.share("file", "single", options).unwrap();
        world.sh("echo more >>guest/file");
    }
    assert_eq!(world.sh("ls guest; cat guest/file; wc -l <single"), "data\nfile\none\nmore\nmore\nmore\n4");
    world.share("file", "host", WRITABLE).unwrap();
    world.sh("test -d guest/file");
    for change in ["rmdir guest/file", "mkdir guest/new", "mv guest/data guest/other", "chmod 777 guest"] {
        world.refuses(change, "Read-only");
    }
}

#[test]
fn what_cannot_be_shared_is_refused_by_name() {
    let world = World::new();
    let _socket = UnixListener::bind(world.path("socket")).unwrap();
    world.sh("mkfifo fifo; mknod device c 1 3; ln -s host link");
    for (source, reason) in [
        ("socket", "a socket"),
        ("fifo", "a FIFO"),
        ("device", "a device"),
        ("link", "a symbolic link"),
        ("absent", "No such file"),
    ] {
        let error = format!("{:#}", world.share("other", source, WRITABLE).unwrap_err());
        assert!(error.contains(reason) && error.contains(&format!("/{source}\"")), "{error}");
    }
    assert!(format!("{:#}", world.share("a/b", "host", WRITABLE).unwrap_err()).contains("\"a/b\" cannot name a share"));
}

#[test]
fn v5_read_only_holds_below_the_source_until_the_share_is_replaced() {
    let world = World::new().mounted();
    world.sh("mkdir 'host/a b' host/late; mount -t tmpfs below 'host/a b'; mkdir 'host/a b/c'; echo text >host/file");
    let submounts = || ["host", "host/a b", "host/late"].map(|path| has_submounts(&world.path(path)).unwrap());
    assert_eq!(submounts(), [true, false, false]);
    world.share("data", "host", Options { follows_host_mounts: true, ..READ_ONLY }).unwrap();
    world.sh("mount -t tmpfs late host/late; mount -t tmpfs deeper 'host/a b/c'");
    assert_eq!(submounts(), [true, true, false]);
    for change in [
        "echo >file",
        "truncate -s0 file",
        "rm file",
        "chmod 0 file",
        "ln file f",
        "mkdir d",
        "touch 'a b/f'",
        "touch late/f",
    ] {
        world.refuses(&format!("cd guest/data; {change}"), "Read-only");
    }
    assert_eq!(world.read("guest/data/file"), "text\n");

    world.share("data", "host", Options { read_only: ReadOnly::Top, ..WRITABLE }).unwrap();
    world.sh("touch 'guest/data/a b/f'");
    world.refuses("echo >guest/data/file", "Read-only");

    let held = fs::File::open(world.path("guest/data/file")).unwrap();
    world.share("data", "host", WRITABLE).unwrap();
    world.sh("chmod 600 guest/data/file; echo new >guest/data/file");
    assert_eq!(std::io::read_to_string(held).unwrap(), "new\n");
}

#[test]
fn later_mounts_of_the_host_appear_only_if_asked_for() {
    let world = World::new().mounted();
    world.sh("mkdir host/late");
    world.share("following", "host", FOLLOWING).unwrap();
    world.share("following", "host", FOLLOWING).unwrap();
    let list = "ls guest/data/late guest/following/late | xargs";
    assert_eq!(world.sh(list), "guest/data/late: guest/following/late:");
    world.sh("mount -t tmpfs late host/late; touch host/late/file");
    assert_eq!(world.sh(list), "guest/data/late: guest/following/late: file");
    assert_eq!(fs::read_to_string(world.of_process("mountinfo")).unwrap().matches(" late ").count(), 1);
    eventually(|| world.try_sh("umount host/late").is_ok());
    assert_eq!(world.sh(list), "guest/data/late: guest/following/late:");
}

#[test]
fn files_of_the_kernel_have_contents_despite_their_size() {
    let world = World::new().mounted();
    world.share("version", "/proc/version", READ_ONLY).unwrap();
    assert_eq!(world.sh("cat guest/version"), world.sh("cat /proc/version"));
}

#[test]
fn the_jail_shows_nothing_and_ends_with_its_owner() {
    let world = World::new();
    let names = Vec::from_iter(fs::read_dir(world.of_process("root")).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(names, ["fd"]);
    assert_eq!(fs::read_to_string(world.of_process("mountinfo")).unwrap().lines().count(), 2);
    let status = world.of_process("status");
    let text = fs::read_to_string(&status).unwrap();
    for line in ["CapPrm:\t00000000000000cb", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(text.contains(line), "{text}");
    }
    // The monitor's end stays open.
    let _socket = world.socket.clone();
    drop(world);
    eventually(|| !fs::read_to_string(&status).is_ok_and(|text| !text.contains("zombie")));
}

/// A shim that dies drops nothing. The kernel only closes its end of the channel.
#[tokio::test]
async fn the_server_ends_when_its_channel_is_closed() {
    let ((control, far), (answers, answer)) = (Channel::pair().unwrap(), Channel::pair().unwrap());
    let (_monitor, socket) = UnixStream::pair().unwrap();
    let mut server = Command::new(PROGRAM).stdin(far.into_inner::<OwnedFd>().unwrap()).spawn().unwrap();
    control.send(&Call { request: Request::Start { socket: Fd::new(socket), inherited: None }, answer }).await.unwrap();
    assert_eq!(answers.receive::<Reply<()>>().await.unwrap(), Ok(()));
    drop(control);
    assert!(timeout(Duration::from_secs(30), server.wait()).await.unwrap().unwrap().success());
}
