//! The devices, driven through their registers as a guest would, and as a hostile one might.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use tiffin_proto::guest::VSOCK_PORT;
use tiffin_proto::monitor::DISK_SLOT_BYTES;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::*;
use crate::disk::{Image, Layered, Volume};

const RAM: u64 = 2 << 20;
const BUFFERS: u64 = 1 << 20;
const QUEUE_SIZE: u16 = 64;
const NEXT: u16 = 1;
const WRITE: u16 = 2;

struct Driver<D> {
    mmio: Mmio<D>,
    memory: &'static GuestMemoryMmap,
    offered: [u16; 3],
    descriptors: u16,
}

/// The descriptor table of a queue. Its available and used rings are the next two pages.
fn table(queue: usize) -> u64 {
    0x1_0000 * (queue as u64 + 1)
}

impl<D: Device> Driver<D> {
    fn new(device: D) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM as usize)]).unwrap();
        let (memory, queues) = (&*Box::leak(Box::new(memory)), device.describe().queues);
        let driver = Self { mmio: Mmio::new(device, memory, None).unwrap(), memory, offered: [0; 3], descriptors: 0 };
        for queue in 0..queues {
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            driver.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            driver.set(VIRTIO_MMIO_QUEUE_DESC_LOW, table(queue) as u32);
            driver.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, table(queue) as u32 + 0x1000);
            driver.set(VIRTIO_MMIO_QUEUE_USED_LOW, table(queue) as u32 + 0x2000);
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver.set(VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_DRIVER_OK);
        driver
    }

    /// The same guest over a new device, by way of the saved state's bytes.
    fn thaw(&mut self, device: D) {
        let state = rmp_serde::from_slice(&rmp_serde::to_vec_named(&self.mmio.save()).unwrap()).unwrap();
        self.mmio = Mmio::new(device, self.memory, Some(&state)).unwrap();
    }

    fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    fn has_stopped(&self) -> bool {
        let mut status = [0; 4];
        self.mmio.read(VIRTIO_MMIO_STATUS.into(), &mut status);
        u32::from_le_bytes(status) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// Queues a chain of addresses, lengths and flags, each linked to the next descriptor.
    fn offer(&mut self, queue: usize, chain: &[(u64, u32, u16)]) {
        let head = self.descriptors % QUEUE_SIZE;
        for &(address, length, flags) in chain {
            let index = u64::from(self.descriptors % QUEUE_SIZE);
            self.descriptors += 1;
            let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(self.descriptors % QUEUE_SIZE) << 48;
            self.memory.write_obj([address, rest], GuestAddress(table(queue) + 16 * index)).unwrap();
        }
        let (available, slot) = (table(queue) + 0x1000, u64::from(self.offered[queue] % QUEUE_SIZE));
        self.offered[queue] += 1;
        self.memory.write_obj(head, GuestAddress(available + 4 + 2 * slot)).unwrap();
        self.memory.write_obj(self.offered[queue], GuestAddress(available + 2)).unwrap();
    }

    /// Gives the device a turn, and then the lengths of all that it has completed on a queue.
    fn completed(&self, queue: usize) -> Vec<u32> {
        let _ = self.mmio.process(Cause::Host);
        let used = table(queue) + 0x2000;
        let count: u16 = self.memory.read_obj(GuestAddress(used + 2)).unwrap();
        (0..u64::from(count)).map(|index| self.memory.read_obj(GuestAddress(used + 8 + 8 * index)).unwrap()).collect()
    }

    fn store(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn load(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Moves the page after [`BUFFERS`] to or from a disk, and gives the status.
    fn block_request(&mut self, kind: u32, sector: u64) -> u32 {
        self.memory.write_obj([kind.into(), sector], GuestAddress(BUFFERS)).unwrap();
        let direction = if kind == VIRTIO_BLK_T_IN { WRITE } else { 0 };
        self.offer(0, &[(BUFFERS, 16, NEXT), (BUFFERS + 4096, 4096, NEXT | direction), (BUFFERS + 16, 1, WRITE)]);
        assert_eq!(self.completed(0).len(), usize::from(self.offered[0]));
        self.load(BUFFERS + 16, 1)[0].into()
    }
}

fn disk() -> Block<Layered> {
    first_slot(|file| Layered::new(file, false).unwrap())
}

fn first_slot<D>(disk: fn(std::fs::File) -> D) -> Block<D> {
    Block([(0, disk(tempfile::tempfile().unwrap()))].into())
}

fn files() -> (Files, UnixStream) {
    let (inner, server) = UnixStream::pair().unwrap();
    inner.set_nonblocking(true).unwrap();
    (Files::new(inner), server)
}

fn net() -> (Net, UnixDatagram) {
    let (tap, wire) = UnixDatagram::pair().unwrap();
    tap.set_nonblocking(true).unwrap();
    (Net::new(Some(OwnedFd::from(tap).into())), wire)
}

fn vsock(state: &VsockState) -> (Vsock, UnixStream) {
    let (inner, owner) = UnixStream::pair().unwrap();
    inner.set_nonblocking(true).unwrap();
    (Vsock::new(state, inner), owner)
}

#[test]
fn a_disk_keeps_blocks_and_refuses_what_is_outside_or_read_only() {
    let mut driver = Driver::new(disk());
    driver.store(BUFFERS + 4096, &[7; 4096]);
    assert_eq!(driver.block_request(VIRTIO_BLK_T_OUT, 8), VIRTIO_BLK_S_OK);
    for (sector, byte) in [(0, 0), (8, 7)] {
        assert_eq!(driver.block_request(VIRTIO_BLK_T_IN, sector), VIRTIO_BLK_S_OK);
        assert_eq!(driver.load(BUFFERS + 4096, 4096), [byte; 4096]);
    }
    for sector in [1, DISK_SLOT_BYTES / 512, u64::MAX - 7] {
        assert_eq!(driver.block_request(VIRTIO_BLK_T_OUT, sector), VIRTIO_BLK_S_IOERR);
    }
    assert_eq!(Driver::new(first_slot(Image)).block_request(VIRTIO_BLK_T_OUT, 0), VIRTIO_BLK_S_IOERR);
}

#[test]
fn file_requests_are_relayed_in_order_however_the_replies_are_cut() {
    let (device, mut server) = files();
    let mut driver = Driver::new(device);
    driver.store(BUFFERS, b"abc");
    driver.offer(0, &[(BUFFERS, 1, 0)]);
    driver.offer(1, &[(BUFFERS + 1, 2, NEXT), (BUFFERS + 100, 2, WRITE)]);
    assert!(driver.completed(1).is_empty());
    let mut requests = [0; 11];
    server.read_exact(&mut requests).unwrap();
    assert_eq!(&requests, b"\x01\0\0\0a\x02\0\0\0bc");

    for byte in b"\0\0\0\0\x03\0\0\0xyz" {
        assert!(driver.completed(1).is_empty() && !driver.mmio.with_device(|files| files.is_idle()));
        server.write_all(&[*byte]).unwrap();
    }
    assert_eq!([0, 1].map(|queue| driver.completed(queue)), [[0], [2]]);
    assert_eq!(driver.load(BUFFERS + 100, 3), b"xy\0");
    assert!(driver.mmio.with_device(|files| files.is_idle()));
}

#[test]
fn a_request_that_was_queued_before_a_freeze_is_served_after_it() {
    let mut driver = Driver::new(Entropy);
    driver.offer(0, &[(BUFFERS, 8, WRITE)]);
    assert_eq!(driver.completed(0), [8]);
    driver.offer(0, &[(BUFFERS, 16, WRITE)]);
    driver.thaw(Entropy);
    assert_eq!(driver.completed(0), [8, 16]);
}

#[test]
fn reported_pages_go_back_to_the_host() {
    let mut driver = Driver::new(Balloon);
    driver.store(BUFFERS, &[1; 8192]);
    driver.offer(2, &[(BUFFERS, 4096, WRITE)]);
    assert_eq!(driver.completed(2), [0]);
    assert_eq!(driver.load(BUFFERS + 4095, 2), [0, 1]);
}

#[test]
fn a_packet_waits_until_the_guest_has_room_for_all_of_it() {
    let (net, wire) = net();
    let mut driver = Driver::new(net);
    wire.send(&[9; 2500]).unwrap();
    for (index, expected) in [vec![], vec![], vec![1000, 1000, 500]].into_iter().enumerate() {
        driver.offer(0, &[(BUFFERS + 1000 * index as u64, 1000, WRITE)]);
        assert_eq!(driver.completed(0), expected);
    }
    assert_eq!(driver.load(BUFFERS + 10, 2490), [&[3, 0][..], &[9; 2488]].concat());
}

#[test]
fn e10_tiny_receive_buffers_stop_the_device_rather_than_spin_it() {
    let (net, wire) = net();
    let mut driver = Driver::new(net);
    wire.send(&[9; 2500]).unwrap();
    (0..QUEUE_SIZE).for_each(|_| driver.offer(0, &[(BUFFERS, 1, WRITE)]));
    assert!(driver.completed(0).is_empty());
    assert!(driver.has_stopped());
}

#[test]
fn s3_a_thaw_resets_the_old_stream_and_then_opens_a_new_one() {
    let mut driver = Driver::new(vsock(&VsockState::default()).0);
    let (device, mut owner) = vsock(&driver.mmio.with_device(|vsock| vsock.save()));
    driver.thaw(device);
    owner.write_all(b"hello").unwrap();
    (0..3).for_each(|index| driver.offer(0, &[(BUFFERS + 100 * index, 100, WRITE)]));
    assert_eq!(driver.completed(0), [44, 44]);
    let port_and_operation = |at| [16, 30].map(|field| driver.load(at + field, 1)[0]);
    assert_eq!([BUFFERS, BUFFERS + 100].map(port_and_operation), [[1, 3], [2, 1]]);

    // The guest accepts with room for 4 bytes, and sends 2.
    for (at, operation, length) in [(BUFFERS + 1000, 2, 0), (BUFFERS + 2000, 5, 2)] {
        let header: [u32; 11] = [3, 0, 2, 0, VSOCK_PORT, 2, length, operation << 16 | 1, 0, 4, 0];
        driver.memory.write_obj(header, GuestAddress(at)).unwrap();
        driver.store(at + 44, b"hi");
        driver.offer(1, &[(at, 44 + length, 0)]);
    }
    assert_eq!(driver.completed(0), [44, 44, 48]);
    assert_eq!(driver.load(BUFFERS + 244, 4), b"hell");
    let mut received = [0; 2];
    owner.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"hi");
}

#[test]
fn e10_a_chain_that_loops_or_leaves_ram_stops_its_device() {
    let looped = [(BUFFERS, 1, NEXT); QUEUE_SIZE as usize];
    for chain in [&looped[..], &[(RAM - 1, 2, WRITE)], &[(BUFFERS, u32::MAX, WRITE)], &[(u64::MAX, 1, WRITE)]] {
        let mut driver = Driver::new(Entropy);
        driver.offer(0, chain);
        assert!(driver.completed(0).is_empty());
        assert!(driver.has_stopped(), "{chain:?}");
    }
}

#[test]
fn e10_random_requests_and_register_writes_never_panic() {
    fn batter<D: Device>(make: impl Fn() -> D) {
        let mut rng = fastrand::Rng::with_seed(10);
        let survivors = (0..200).filter(|_| {
            let mut driver = Driver::new(make());
            for _ in 0..rng.usize(1..20) {
                let small = std::iter::repeat_with(|| if rng.u8(..4) == 0 { rng.u8(..12) } else { 0 });
                driver.store(BUFFERS, &small.take(64).collect::<Vec<_>>());
                let mut length = || [0, 1, 16, 44, 4096, rng.u32(..70_000)][rng.usize(..6)];
                let chain = [(BUFFERS, length(), NEXT), (BUFFERS, length(), NEXT | WRITE), (BUFFERS, length(), WRITE)];
                driver.offer(rng.usize(..3), &chain[rng.usize(..2)..]);
                match rng.u8(..10) {
                    0 => driver.set(rng.u32(..0x110) & !3, rng.u32(..) >> rng.u32(..32)),
                    1 => driver.store(table(rng.usize(..3)) + 0x1000 * rng.u64(..2) + rng.u64(..64), &[rng.u8(..)]),
                    _ => driver.mmio.read(rng.u64(..0x1000), &mut [0; 8][..rng.usize(..=8)]),
                }
                let _ = driver.mmio.process(Cause::Host);
            }
            !driver.has_stopped()
        });
        assert!((1..200).contains(&survivors.count()), "the input is always or never acceptable");
    }
    batter(disk);
    batter(|| first_slot(Image));
    batter(|| first_slot(Volume::new));
    batter(|| files().0);
    batter(|| net().0);
    batter(|| vsock(&VsockState::default()).0);
    batter(|| Entropy);
    batter(|| Balloon);
}
