//! Guest RAM: one private mapping, which `fork()` shares copy-on-write.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use tiffin_proto::Fd;
use tiffin_proto::monitor::{GAP, HUGE_PAGE, high_memory};
use tiffin_proto::sparse::data_ranges;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion, VolatileSlice};

const PAGE: usize = 4096;
const MAX_BYTES: u64 = 1 << 40;
const PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_NORESERVE;

/// The mapping has room for the largest guest. It is never unmapped: a process has one, until it exits.
pub struct Memory {
    pub guest: &'static GuestMemoryMmap,
    pub boot_bytes: u64,
    pub bytes: u64,
    /// The parts that are mapped from a file.
    pub mapped: Vec<Range<u64>>,
    /// The pidfd of the process that fills that file, if one does.
    pub pager: Option<Fd>,
    start: *mut u8,
}

impl Memory {
    pub fn new(bytes: u64) -> Result<Self> {
        let (room, flags) = ((MAX_BYTES + HUGE_PAGE) as usize, PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let mapped = unsafe { libc::mmap(std::ptr::null_mut(), room, libc::PROT_NONE, flags, -1, 0) };
        let mapped = Errno::result(mapped).context("cannot map guest RAM")?.cast::<u8>();
        // KVM uses a huge page only where the host and guest addresses are aligned alike.
        let start = mapped.wrapping_add(mapped.align_offset(HUGE_PAGE as usize));
        let mut memory = Self {
            guest: Box::leak(Box::default()),
            boot_bytes: bytes,
            bytes: 0,
            mapped: Vec::new(),
            pager: None,
            start,
        };
        memory.grow(bytes).map(|()| memory)
    }

    /// Replaces [`Self::guest`]. The old one stays valid, for the RAM that it has.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        ensure!(
            (self.bytes + 1..=MAX_BYTES).contains(&bytes) && bytes.is_multiple_of(HUGE_PAGE),
            "{bytes} bytes of RAM is not a multiple of 2 MiB, above the present size and up to 1 TiB"
        );
        let (added, length) = (self.start.wrapping_add(self.bytes as usize).cast(), (bytes - self.bytes) as usize);
        // SAFETY: the range lies inside the mapping, and nothing refers to it yet.
        Errno::result(unsafe { libc::mprotect(added, length, PROTECTION) }).context("cannot map guest RAM")?;
        // SAFETY: advice about that range. A host without huge pages refuses it, and is only slower.
        unsafe { libc::madvise(added, length, libc::MADV_HUGEPAGE) };

        let low = self.boot_bytes.min(GAP);
        let parts = [(0, 0..low), (low, high_memory(self.boot_bytes, bytes))];
        let regions = parts.into_iter().filter(|(_, part)| !part.is_empty()).map(|(offset, part)| {
            let (start, length) = (self.start.wrapping_add(offset as usize), (part.end - part.start) as usize);
            // SAFETY: the part lies inside the mapping, which is never unmapped.
            let region = unsafe { MmapRegion::build_raw(start, length, PROTECTION, PRIVATE) }?;
            GuestRegionMmap::new(region, GuestAddress(part.start)).context("guest RAM overflows the address space")
        });
        self.guest = Box::leak(Box::new(GuestMemoryMmap::from_regions(regions.collect::<Result<_>>()?)?));
        self.bytes = bytes;
        Ok(())
    }

    /// Maps the file's data privately. Its holes stay anonymous, so they get huge pages and fork quickly.
    pub fn load(boot_bytes: u64, bytes: u64, file: &File) -> Result<Self> {
        let mut memory = Self::new(boot_bytes)?;
        if bytes != boot_bytes {
            memory.grow(bytes)?;
        }
        ensure!(file.metadata()?.len() == bytes, "the saved memory has another size than its VM");
        memory.mapped = data_ranges(file, HUGE_PAGE)?;
        for &Range { start, end } in &memory.mapped {
            let (flags, length, fd) = (PRIVATE | libc::MAP_FIXED, (end - start) as usize, file.as_raw_fd());
            // SAFETY: the range lies inside guest RAM, which nothing refers to yet. The mapping is
            // private, and whoever saved the file has sealed it, so only this process changes these pages.
            let mapped = unsafe {
                libc::mmap(memory.start.add(start as usize).cast(), length, PROTECTION, flags, fd, start as i64)
            };
            Errno::result(mapped).context("cannot map the saved memory")?;
        }
        Ok(memory)
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }
}

/// Gives pages that the guest has freed back to the host.
pub fn release(pages: &VolatileSlice) -> Result<()> {
    ensure!(pages.len().is_multiple_of(PAGE), "a range of free pages ends inside a page");
    // SAFETY: the slice is guest RAM, which is only ever accessed as volatile bytes of any value.
    let result = unsafe { libc::madvise(pages.ptr_guard_mut().as_ptr().cast(), pages.len(), libc::MADV_DONTNEED) };
    Errno::result(result).map(drop).context("cannot release free pages")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::{Address, Bytes, GuestMemory};

    use super::*;

    #[test]
    fn ram_beyond_three_gib_lies_above_the_gap() {
        let memory = Memory::new(5 << 30).unwrap();
        assert!(!memory.guest.address_in_range(GuestAddress(GAP)));
        assert_eq!(memory.guest.last_addr().0, (6 << 30) - 1);
    }

    #[test]
    fn added_ram_lies_above_the_gap_and_the_rest_stays() {
        let mut memory = Memory::new(16 << 20).unwrap();
        memory.guest.write_obj(7u64, GuestAddress(8)).unwrap();
        memory.grow(144 << 20).unwrap();
        memory.guest.write_obj(9u64, memory.guest.last_addr().unchecked_sub(7)).unwrap();
        assert_eq!(memory.guest.last_addr().0, (4 << 30) + (128 << 20) - 1);
        assert_eq!(memory.guest.read_obj::<u64>(GuestAddress(8)).unwrap(), 7);
        assert!(!memory.guest.address_in_range(GuestAddress(16 << 20)));
        assert!(memory.grow(16 << 20).is_err() && memory.grow(2 << 40).is_err());
    }

    #[test]
    fn loaded_memory_equals_the_saved_and_never_writes_back() {
        let (file, address) = (tempfile::tempfile().unwrap(), GuestAddress((6 << 20) + 8));
        file.set_len(32 << 20).unwrap();
        [address.0, 20 << 20].into_iter().for_each(|offset| file.write_all_at(&[7], offset).unwrap());

        let load = || Memory::load(16 << 20, 32 << 20, &file).unwrap();
        load().guest.write_obj(9u64, address).unwrap();
        let read = |address| load().guest.read_obj::<u64>(address).unwrap();
        assert_eq!([address, GuestAddress((4 << 30) + (4 << 20))].map(read), [7, 7]);
        assert_eq!(load().mapped, [6 << 20..8 << 20, 20 << 20..22 << 20]);
        assert!(Memory::load(4 << 20, 4 << 20, &file).is_err() && Memory::load(64 << 20, 32 << 20, &file).is_err());
    }
}
