//! A block device that is a row of slots, each with a [`Disk`] or empty. A request is on the host's side before it is acknowledged.

use std::io;

use anyhow::{Context, Result};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::ring::RING_SIZE;
use super::{Buffers, Cause, Chain, Description, Device, Ring};
use crate::disk::{Disk, Slots};

const SECTOR: u64 = 512;
const MAX_DISCARD_SECTORS: u32 = 2 << 20;
/// Four times the most that Linux asks for.
const MAX_REQUEST_BYTES: usize = 16 << 20;

pub struct Block<D>(pub Slots<D>);

impl<D: Disk> Device for Block<D> {
    fn describe(&self) -> Description {
        let features = const { &[VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_BLK_SIZE, D::FEATURE] };
        // Few pods have a volume, the only kind that is flushed.
        Description { kind: VIRTIO_ID_BLOCK, features, queues: 1, busy: D::FEATURE != VIRTIO_BLK_F_FLUSH }
    }

    fn config(&self) -> Vec<u8> {
        let (segments, block) = (u32::from(RING_SIZE) - 2, D::BLOCK as u32);
        // From `size_max` to `discard_sector_alignment` of `virtio_blk_config`.
        let words = [0, segments, 0, block, 0, 0, 0, MAX_DISCARD_SECTORS, 1, block / SECTOR as u32];
        (u64::from(D::SLOTS) * D::SLOT_BYTES / SECTOR)
            .to_le_bytes()
            .into_iter()
            .chain(words.into_iter().flat_map(u32::to_le_bytes))
            .collect()
    }

    fn process(&mut self, rings: &mut [Ring], _: Cause) -> Result<()> {
        rings[0].serve(|Chain { readable, writable, .. }| {
            let [kind, sector] = readable.get::<[u64; 2]>()?;
            let room = writable.len();
            let reply = writable.take(room.checked_sub(1).context("a request has no room for its status")?);
            let status = match self.execute(kind as u32, sector, readable, reply) {
                Ok(()) => VIRTIO_BLK_S_OK,
                Err(error) if error.kind() == io::ErrorKind::Unsupported => VIRTIO_BLK_S_UNSUPP,
                Err(_) => VIRTIO_BLK_S_IOERR,
            };
            writable.put(&[status as u8]);
            Ok(room)
        })
    }
}

impl<D: Disk> Block<D> {
    fn execute(&mut self, kind: u32, sector: u64, request: &mut Buffers, reply: Buffers) -> io::Result<()> {
        if request.len().max(reply.len()) > MAX_REQUEST_BYTES {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        match kind {
            VIRTIO_BLK_T_IN => self.find(sector, reply.len() as u64).and_then(|(disk, at)| disk.read(at, reply)),
            VIRTIO_BLK_T_OUT => self.find(sector, request.len() as u64).and_then(|(disk, at)| disk.write(at, request)),
            VIRTIO_BLK_T_DISCARD => {
                let [sector, sectors] = request.get::<[u64; 2]>()?;
                let bytes = u64::from((sectors as u32).min(MAX_DISCARD_SECTORS)) * SECTOR;
                self.find(sector, bytes).and_then(|(disk, at)| disk.discard(at, bytes))
            }
            VIRTIO_BLK_T_FLUSH => self.0.values_mut().try_for_each(D::flush),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Accepts only whole blocks inside one filled slot, and gives their offset there.
    fn find(&mut self, sector: u64, bytes: u64) -> io::Result<(&mut D, u64)> {
        let slot_sectors = D::SLOT_BYTES / SECTOR;
        let offset = sector % slot_sectors * SECTOR;
        let fits = offset + bytes <= D::SLOT_BYTES && (offset | bytes).is_multiple_of(D::BLOCK);
        let disk = u32::try_from(sector / slot_sectors).ok().and_then(|slot| self.0.get_mut(&slot));
        Ok((disk.filter(|_| fits).ok_or(io::ErrorKind::InvalidInput)?, offset))
    }
}
