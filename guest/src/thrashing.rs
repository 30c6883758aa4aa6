//! Ends a container that has no memory left for its own code.
//!
//! In the guest a container pays for the page cache of its image. At its limit the kernel can always
//! evict that code once more, so it never declares the container out of memory, and the container
//! crawls for minutes. The agent looks for this, but only while some container is at its limit.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout};

use crate::cgroup::Cgroup;

const INTERVAL: Duration = Duration::from_secs(1);
/// How many looks in a row have to find a container thrashing.
const STRIKES: u8 = 3;
/// A container that has more cache than this, or than this share of its memory, still has room.
const MAX_CACHE: u64 = 4 << 20;
const MAX_CACHE_SHARE: u64 = 16;
const PAGE: u64 = 4096;

/// Says when a container has met its limit, at most once an interval.
pub struct Alarm {
    events: File,
    quiet_until: Instant,
}

impl Alarm {
    pub fn new(pod: &Cgroup) -> Result<Self> {
        let events = pod.open("memory.events")?;
        // A file that has never been read counts as changed.
        events.read_at(&mut [0; 256], 0)?;
        Ok(Self { events, quiet_until: Instant::now() })
    }

    /// What to wait for, and when to ask again.
    pub fn interest(&self) -> (Option<PollFd<'_>>, PollTimeout) {
        match self.quiet_until.checked_duration_since(Instant::now()) {
            Some(rest) => (None, PollTimeout::from(rest.as_millis() as u16 + 1)),
            None => (Some(PollFd::new(self.events.as_fd(), PollFlags::POLLPRI)), PollTimeout::NONE),
        }
    }

    pub fn acknowledge(&mut self) -> Result<()> {
        self.events.read_at(&mut [0; 256], 0)?;
        self.quiet_until = Instant::now() + INTERVAL;
        Ok(())
    }
}

/// What the last looks at one container found.
#[derive(Default)]
pub struct Watch {
    last: Option<(Instant, Usage)>,
    strikes: u8,
}

/// In bytes.
#[derive(Clone, Copy)]
struct Usage {
    total: u64,
    cache: u64,
    /// Ever read again soon after being evicted.
    refaulted: u64,
}

impl Watch {
    pub fn look(&mut self, cgroup: &Cgroup) -> Result<()> {
        let usage = Usage::of(cgroup).context("cannot read the memory statistics")?;
        if self.is_hopeless(Instant::now(), usage) {
            // With a limit that no eviction can meet, the kernel picks the victim and counts the kill as always.
            cgroup.squeeze(usage.total.saturating_sub(usage.cache + usage.least_room()))?;
        }
        Ok(())
    }

    fn is_hopeless(&mut self, now: Instant, usage: Usage) -> bool {
        // Thrashing is reading the whole of a tiny cache anew every second.
        let thrashes = self.last.replace((now, usage)).is_some_and(|(then, before)| {
            let refaulted = usage.refaulted.saturating_sub(before.refaulted);
            usage.cache < usage.least_room() && refaulted > usage.cache.max(PAGE) * (now - then).as_secs().max(1)
        });
        self.strikes = if thrashes { self.strikes % STRIKES + 1 } else { 0 };
        self.strikes == STRIKES
    }
}

impl Usage {
    fn of(cgroup: &Cgroup) -> Option<Self> {
        let stat = cgroup.read("memory.stat")?;
        let field = |name: &str| stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
        Some(Self {
            total: cgroup.read("memory.current")?.trim().parse().ok()?,
            cache: u64::saturating_sub(field("file")?, field("shmem")?),
            refaulted: field("workingset_refault_file")? * PAGE,
        })
    }

    fn least_room(&self) -> u64 {
        MAX_CACHE.min(self.total / MAX_CACHE_SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The look at which a container of 128 MiB is given up.
    fn verdict(cache: u64, refaulted_per_look: u64, seconds_apart: u32) -> Option<u32> {
        let (mut watch, start) = (Watch::default(), Instant::now());
        (0..20).find(|&look| {
            let usage = Usage { total: 128 << 20, cache, refaulted: refaulted_per_look * u64::from(look) };
            watch.is_hopeless(start + INTERVAL * seconds_apart * look, usage)
        })
    }

    #[test]
    fn p5_only_a_tiny_cache_that_turns_over_quickly_is_hopeless() {
        assert_eq!(verdict(200 << 10, 1 << 20, 1), Some(3));
        assert_eq!(verdict(60 << 20, 500 << 20, 1), None, "it rereads large files");
        assert_eq!(verdict(200 << 10, 0, 1), None, "it is full, and at rest");
        assert_eq!(verdict(200 << 10, 1 << 20, 60), None, "it is full, and seldom wakes");
    }
}
