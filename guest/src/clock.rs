//! The wall clock, which the host keeps right.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::time::{TimeVal, TimeValLike};
use nix::time::{ClockId, clock_settime};

pub fn set(now: SystemTime) -> Result<()> {
    clock_settime(ClockId::CLOCK_REALTIME, now.duration_since(UNIX_EPOCH)?.into()).context("cannot set the clock")
}

pub fn slew(microseconds: i64) -> Result<()> {
    // SAFETY: the first pointer is valid for the call, and the second may be null.
    let result = unsafe { libc::adjtime(TimeVal::microseconds(microseconds).as_ref(), std::ptr::null_mut()) };
    Errno::result(result).map(drop).context("cannot slew the clock")
}
