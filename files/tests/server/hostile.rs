//! Requests that no kernel would send.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use fuse_backend_rs::abi::fuse_abi::{
    CreateIn, EntryOut, InHeader, MknodIn, Opcode, OpenIn, OpenOut, OutHeader, ROOT_ID, ReadIn, SetattrIn, SetattrValid,
};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tiffin_proto::monitor::MAX_FUSE_MESSAGE;
use vm_memory::ByteValued;

use crate::world::{READ_ONLY, WRITABLE, World, exchange, frame, receive};

fn request(opcode: u32, nodeid: u64, unique: u64, body: &[u8]) -> Vec<u8> {
    let len = (size_of::<InHeader>() + body.len()) as u32;
    [InHeader { len, opcode, unique, nodeid, ..Default::default() }.as_slice(), body].concat()
}

fn decode<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(&bytes[..size_of::<T>()]);
    value
}

impl World {
    fn call(&self, opcode: Opcode, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>, Errno> {
        let reply = exchange(&self.socket.lock().unwrap(), &request(opcode as u32, node, 1, &parts.concat())).unwrap();
        match decode::<OutHeader>(&reply).error {
            0 => Ok(reply[size_of::<OutHeader>()..].into()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn node(&self, path: &str) -> Result<u64, Errno> {
        let look_up = |parent, name: &str| self.call(Opcode::Lookup, parent, &[name.as_bytes(), b"\0"]);
        path.split('/').try_fold(ROOT_ID, |parent, name| Ok(decode::<EntryOut>(&look_up(parent, name)?).nodeid))
    }

    fn create(&self, parent: u64, name: &[u8]) -> Result<Vec<u8>, Errno> {
        let create = CreateIn { flags: (libc::O_WRONLY | libc::O_TRUNC) as u32, mode: 0o600, ..Default::default() };
        self.call(Opcode::Create, parent, &[create.as_slice(), name, b"\0"])
    }

    /// The names, contents and times of change of everything in a directory.
    fn fingerprint(&self, directory: &str) -> String {
        self.sh(&format!("find {directory} -printf '%p %C@\n' -type f -exec cat {{}} +"))
    }
}

#[test]
fn e6_no_name_or_link_leads_out_of_a_share() {
    let world = World::new();
    world.sh("mkdir canary; echo secret >canary/file; ln -s ../canary host/up; ln -s $PWD/canary/file host/link");
    let (before, data) = (world.fingerprint("canary"), world.node("data").unwrap());
    for name in [&b".."[..], b".", b"", b"../canary/file", b"up/file", world.path("canary/file").as_os_str().as_bytes()]
    {
        for opcode in [Opcode::Lookup, Opcode::Unlink, Opcode::Rmdir] {
            assert_eq!(world.call(opcode, data, &[name, b"\0"]), Err(Errno::INVAL));
        }
        assert_eq!(world.create(data, name), Err(Errno::INVAL));
        assert_eq!(world.call(Opcode::Rename, data, &[data.as_slice(), b"link\0", name, b"\0"]), Err(Errno::INVAL));
    }
    assert_eq!(world.node("data/up/file"), Err(Errno::NOTDIR));
    assert_eq!(world.create(data, b"link"), Err(Errno::STALE));
    let link = world.node("data/link").unwrap();
    assert_eq!(world.call(Opcode::Open, link, &[OpenIn::default().as_slice()]), Err(Errno::PERM));
    for valid in [SetattrValid::MODE, SetattrValid::SIZE, SetattrValid::UID, SetattrValid::MTIME] {
        let _ =
            world.call(Opcode::Setattr, link, &[SetattrIn { valid: valid.bits(), ..Default::default() }.as_slice()]);
    }
    world.call(Opcode::Link, data, &[link.as_slice(), b"twin\0"]).unwrap();
    world.sh("test -L host/twin");
    assert_eq!(world.fingerprint("canary"), before);
}

#[test]
fn e6_a_directory_that_is_swapped_for_a_link_or_moved_out_is_not_followed() {
    let world = World::new();
    world.sh("mkdir -p canary/inner host/outer/inner; ln -s ../canary host/link");
    let (before, inner) = (world.fingerprint("canary"), world.node("data/outer/inner").unwrap());
    let (outer, link, done) = (world.path("host/outer"), world.path("host/link"), AtomicBool::new(false));
    let mut outcomes = [0; 2];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                (0..2).for_each(|_| renameat_with(CWD, &outer, CWD, &link, RenameFlags::EXCHANGE).unwrap());
            }
        });
        for name in 0..20_000 {
            outcomes[usize::from(world.create(inner, name.to_string().as_bytes()).is_ok())] += 1;
            if outcomes.iter().all(|&count| count >= 200) {
                break;
            }
        }
        done.store(true, Ordering::Relaxed);
    });
    assert!(outcomes.iter().all(|&count| count > 0), "there was no race: {outcomes:?}");
    assert_eq!(world.fingerprint("canary"), before);

    world.call(Opcode::Opendir, inner, &[OpenIn::default().as_slice()]).unwrap();
    fs::rename(outer, world.path("outside")).unwrap();
    assert_eq!(world.create(inner, b"late"), Err(Errno::STALE));
}

#[test]
fn no_device_is_made_and_no_fifo_or_device_is_opened() {
    let world = World::new();
    world.sh("mkfifo host/fifo; mknod host/device c 1 3");
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        let node = MknodIn { mode: kind | 0o600, ..Default::default() };
        assert_eq!(
            world.call(Opcode::Mknod, world.node("data").unwrap(), &[node.as_slice(), b"new\0"]),
            Err(Errno::PERM)
        );
    }
    for node in ["data/fifo", "data/device"].map(|path| world.node(path).unwrap()) {
        for opcode in [Opcode::Open, Opcode::Opendir] {
            assert_eq!(world.call(opcode, node, &[OpenIn::default().as_slice()]), Err(Errno::PERM));
        }
    }
}

#[test]
fn e10_random_requests_are_all_answered_in_order_and_stay_in_their_share() {
    let world = World::new();
    world.sh("mkdir -p canary fixed/a host/a; echo text | tee canary/b fixed/b host/b; ln -s ../canary host/c");
    // Small, so that no random size fills the disk.
    world.sh("mkdir small; mount -t tmpfs -o size=8m,nr_inodes=4k small small; cp -a host/* small");
    world.share("data", "small", WRITABLE).unwrap();
    world.share("fixed", "fixed", READ_ONLY).unwrap();
    let before = world.fingerprint("canary fixed");
    let mut nodes = Vec::from(["data", "fixed", "fixed/a", "fixed/b"].map(|path| world.node(path).unwrap()));
    let mut handles = vec![(ROOT_ID, 0)];
    let (mut rng, socket) = (fastrand::Rng::with_seed(1), world.socket.lock().unwrap());
    let mut succeeded = std::collections::BTreeSet::new();
    for _ in 0..4000 {
        let batch = Vec::from_iter((0..8).map(|unique| {
            let (opcode, (open, handle)) = (rng.u32(..54), *rng.choice(&handles).unwrap());
            let any_node =
                |rng: &mut fastrand::Rng| [nodes[rng.usize(..4)], nodes[rng.usize(..nodes.len())]][rng.usize(..2)];
            let (node, mut body) =
                if rng.bool() { (open, handle.as_slice().to_vec()) } else { (any_node(&mut rng), vec![]) };
            for _ in 0..rng.choice([0, 1, 1, 2, 4, 12]).unwrap() {
                let small = rng.u64(..8) << rng.choice([0, 0, 9, 32]).unwrap();
                body.extend([0, 0, small, small, any_node(&mut rng), rng.u64(..), u64::MAX][rng.usize(..7)].as_slice());
            }
            for _ in 0..rng.usize(..3) {
                body.extend(
                    rng.choice(["a\0", "b\0", "c\0", "d\0", "user.a\0", "..\0", "../canary\0", "c/b\0", "e"])
                        .unwrap()
                        .bytes(),
                );
            }
            let mut bytes = request(opcode, node, unique, &body);
            bytes.truncate(if rng.u8(..) < 8 { rng.usize(..bytes.len()) } else { bytes.len() });
            (opcode, node, bytes)
        }));
        (&*socket).write_all(&Vec::from_iter(batch.iter().flat_map(|(.., bytes)| frame(bytes)))).unwrap();
        for (unique, (opcode, node, bytes)) in (0..).zip(batch) {
            let (reply, is) = (receive(&socket).unwrap(), |any: &[Opcode]| any.iter().any(|&it| it as u32 == opcode));
            if bytes.len() < size_of::<InHeader>() || is(&[Opcode::Forget, Opcode::BatchForget, Opcode::Interrupt]) {
                assert!(reply.is_empty());
                continue;
            }
            let (header, body) = (decode::<OutHeader>(&reply), &reply[size_of::<OutHeader>()..]);
            assert_eq!((header.unique, header.len as usize), (unique, reply.len()));
            if header.error == 0 {
                succeeded.insert(opcode);
                if is(&[Opcode::Lookup, Opcode::Mkdir, Opcode::Symlink, Opcode::Create]) {
                    nodes.push(decode::<EntryOut>(body).nodeid);
                } else if is(&[Opcode::Open, Opcode::Opendir]) {
                    handles.push((node, decode::<OpenOut>(body).fh));
                }
            }
        }
    }
    assert!(succeeded.len() >= 24, "too few kinds of request got past the checks: {succeeded:?}");
    assert_eq!(world.fingerprint("canary fixed"), before);
}

#[test]
fn a_monitor_that_stalls_does_not_hold_up_the_shim_and_one_that_overruns_ends_the_server() {
    let world = World::new();
    world.sh("truncate -s 1M host/file");
    let file = world.node("data/file").unwrap();
    let fh = decode::<OpenOut>(&world.call(Opcode::Open, file, &[OpenIn::default().as_slice()]).unwrap()).fh;
    let read = ReadIn { fh, size: u32::MAX, ..Default::default() };
    let reads = frame(&request(Opcode::Read as u32, file, 1, read.as_slice())).repeat(20);
    let mut socket = world.socket.lock().unwrap();
    let (most, last) = reads.split_at(reads.len() - 5);
    socket.write_all(most).unwrap();
    world.save();
    (0..19).for_each(|_| assert_eq!(receive(&socket).unwrap().len(), 16 + (1 << 20)));
    world.save();
    socket.write_all(last).unwrap();
    receive(&socket).unwrap();

    assert_eq!(
        exchange(&socket, &[0; MAX_FUSE_MESSAGE]).map(|reply| decode::<OutHeader>(&reply).error).unwrap(),
        -libc::ENOSYS
    );
    socket.write_all(&(MAX_FUSE_MESSAGE as u32 + 1).to_le_bytes()).unwrap();
    world.runtime.block_on(world.server.exited());
    assert!(format!("{:#}", world.runtime.block_on(world.server.save()).unwrap_err()).contains("has gone"));
}
