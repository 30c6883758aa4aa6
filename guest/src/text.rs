//! Moves the agent's own code into huge pages.
//!
//! The kernel unpacks it into small pages, among others that get written. A thawed VM faults on each
//! of those, but only once on a huge page that nobody writes, and a forked child does not fault at all.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use anyhow::{Result, ensure};
use nix::sys::mman::{MRemapFlags, MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, mprotect, mremap};

const HUGE_PAGE: usize = 2 << 20;

// From the linker: where the first segment, of code and constants, starts and ends. `build.rs` has it
// start on a huge page, and keeps the data out of the one in which it ends.
unsafe extern "C" {
    static __executable_start: u8;
    static _etext: u8;
}

pub fn move_to_huge_pages() -> Result<()> {
    let (start, end) = (&raw const __executable_start, &raw const _etext);
    ensure!(start.addr().is_multiple_of(HUGE_PAGE), "the agent's code does not start on a huge page");
    let used = end.addr() - start.addr();
    let length = used.next_multiple_of(HUGE_PAGE);
    let writable = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the copy is a new mapping, which the kernel aligns for its length. It then replaces, in one
    // call, a range that holds the same bytes and a gap, so no code or constant is seen to change.
    unsafe {
        let copy = mmap_anonymous(None, NonZeroUsize::try_from(length)?, writable, MapFlags::MAP_PRIVATE)?;
        madvise(copy, length, MmapAdvise::MADV_HUGEPAGE)?;
        start.copy_to_nonoverlapping(copy.as_ptr().cast(), used);
        mprotect(copy, length, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC)?;
        let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
        mremap(copy, length, length, flags, NonNull::new(start as *mut c_void))?;
    }
    Ok(())
}
