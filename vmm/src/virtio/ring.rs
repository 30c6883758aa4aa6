//! One virtqueue, as a device uses it.

use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemory, GuestMemoryMmap};

use super::Buffers;

pub const RING_SIZE: u16 = 256;
/// With [`RING_SIZE`] chains to a turn, these bound how long one device can keep the others and a freeze waiting.
const MAX_DESCRIPTORS: usize = RING_SIZE as usize;
const BYTES_PER_TURN: usize = 4 << 20;

/// A request, all of which lies in guest RAM.
pub struct Chain {
    pub head: u16,
    pub readable: Buffers<'static>,
    pub writable: Buffers<'static>,
}

pub struct Ring {
    pub queue: Queue,
    pub memory: &'static GuestMemoryMmap,
    /// The used index when this turn began.
    announced: u16,
    chains_left: u16,
    bytes_left: usize,
    /// The turn ended with work left.
    cut_short: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RingState(#[serde(with = "Fields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct Fields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Ring {
    pub fn new(memory: &'static GuestMemoryMmap, state: Option<&RingState>) -> Result<Self> {
        let queue = state.map_or_else(|| Queue::new(RING_SIZE), |state| Queue::try_from(state.0))?;
        ensure!(queue.max_size() == RING_SIZE, "a saved queue has room for {} requests", queue.max_size());
        Ok(Self { queue, memory, announced: 0, chains_left: 0, bytes_left: 0, cut_short: false })
    }

    pub fn save(&self) -> RingState {
        RingState(self.queue.state())
    }

    pub fn begin_turn(&mut self) -> Result<()> {
        ensure!(!self.queue.ready() || self.queue.is_valid(self.memory), "a queue lies outside guest RAM");
        (self.announced, self.cut_short) = (self.queue.next_used(), false);
        (self.chains_left, self.bytes_left) = (RING_SIZE, BYTES_PER_TURN);
        Ok(())
    }

    pub fn cut_short(&self) -> bool {
        self.cut_short
    }

    /// Whether the guest wants an interrupt for what this turn completed.
    pub fn needs_interrupt(&self) -> bool {
        let used = self.queue.next_used();
        if used == self.announced || !self.queue.event_idx_enabled() {
            return used != self.announced;
        }
        fence(Ordering::SeqCst);
        let wanted_after = GuestAddress(self.queue.avail_ring() + 4 + 2 * u64::from(self.queue.size()));
        let passed = |wanted: u16| wanted.wrapping_sub(self.announced) < used.wrapping_sub(self.announced);
        self.memory.load(wanted_after, Ordering::Relaxed).is_ok_and(passed)
    }

    /// The next request. After `None`, the device is called again when there is one.
    pub fn pop(&mut self) -> Result<Option<Chain>> {
        if !self.queue.ready() {
            return Ok(None);
        }
        if self.chains_left == 0 || self.bytes_left == 0 {
            self.cut_short = true;
            return Ok(None);
        }
        let mut next = self.queue.iter(self.memory)?.next();
        if next.is_none() && self.queue.enable_notification(self.memory)? {
            next = self.queue.iter(self.memory)?.next();
        }
        let Some(descriptors) = next else { return Ok(None) };

        let mut chain = Chain { head: descriptors.head_index(), readable: <_>::default(), writable: <_>::default() };
        let mut ended = false;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            let slice = self.memory.get_slice(descriptor.addr(), descriptor.len() as usize);
            let side = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            side.push(slice.context("a request points outside guest RAM")?);
            ended = !descriptor.has_next();
        }
        ensure!(ended, "a request's descriptors loop, break off or are too many");
        self.chains_left -= 1;
        self.bytes_left = self.bytes_left.saturating_sub(chain.readable.len() + chain.writable.len());
        Ok(Some(chain))
    }

    /// Leaves the last `count` popped chains for another time.
    pub fn put_back(&mut self, count: usize) {
        (0..count).for_each(|_| self.queue.go_to_previous_position());
    }

    /// Hands chains back, each with the number of bytes written to it. The guest sees all of them at once.
    pub fn complete(&mut self, chains: &[(u16, usize)]) -> Result<()> {
        let Some((&(last, written), others)) = chains.split_last() else { return Ok(()) };
        for &(head, written) in others {
            let next = self.queue.next_used();
            let element = self.queue.used_ring() + 4 + 8 * u64::from(next % self.queue.size());
            self.memory.write_obj([u32::from(head), written as u32], GuestAddress(element))?;
            self.queue.set_next_used(next.wrapping_add(1));
        }
        Ok(self.queue.add_used(self.memory, last, written as u32)?)
    }

    /// Completes every waiting request with `answer`, which says how many bytes it wrote.
    pub fn serve(&mut self, mut answer: impl FnMut(&mut Chain) -> Result<usize>) -> Result<()> {
        while let Some(mut chain) = self.pop()? {
            let written = answer(&mut chain)?;
            self.complete(&[(chain.head, written)])?;
        }
        Ok(())
    }
}
