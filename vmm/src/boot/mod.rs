//! Starts Linux by its 64-bit boot protocol, with no firmware.

mod mp_table;

use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::{Context, Result};
use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use tiffin_proto::monitor::KERNEL_ARGUMENTS;
use vm_memory::{Bytes, GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion};

use crate::layout::*;

/// Loads the kernel and points the first vCPU at it. `arguments` are further ones for the kernel.
pub fn prepare(
    memory: &GuestMemoryMmap,
    first: &VcpuFd,
    max_vcpus: u8,
    mut kernel: File,
    mut initrd: File,
    arguments: &str,
) -> Result<()> {
    let kernel = Elf::load(memory, None, &mut kernel, Some(GuestAddress(HIGH_MEMORY)))
        .context("cannot load the guest kernel, which has to be an uncompressed ELF file")?;

    // Right behind the kernel, so that boot touches few huge pages. Linux's early allocator has the gap.
    let initrd_address = kernel.kernel_end.next_multiple_of(2 << 20) + (2 << 20);
    let initrd_length = initrd.seek(SeekFrom::End(0))?;
    initrd.rewind()?;
    memory
        .read_exact_volatile_from(GuestAddress(initrd_address), &mut initrd, initrd_length as usize)
        .context("cannot load the guest's initrd")?;

    let command_line = format!("{KERNEL_ARGUMENTS} {arguments}\0");
    memory.write_slice(command_line.as_bytes(), GuestAddress(COMMAND_LINE))?;
    memory.write_slice(&mp_table::build(max_vcpus), GuestAddress(MP_TABLE))?;

    let mut params = boot_params::default();
    params.hdr.type_of_loader = 0xff;
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.kernel_alignment = 16 << 20;
    params.hdr.cmd_line_ptr = COMMAND_LINE as u32;
    params.hdr.cmdline_size = command_line.len() as u32;
    params.hdr.ramdisk_image = initrd_address as u32;
    params.hdr.ramdisk_size = initrd_length as u32;
    let regions = memory.iter().map(|region| region.start_addr().0.max(HIGH_MEMORY)..region.last_addr().0 + 1);
    for (index, ram) in std::iter::once(0..MP_TABLE).chain(regions).enumerate() {
        params.e820_table[index] = boot_e820_entry { addr: ram.start, size: ram.end - ram.start, type_: 1 };
        params.e820_entries += 1;
    }
    memory.write_obj(params, GuestAddress(BOOT_PARAMS))?;

    enter_long_mode(memory, first)?;
    let (rip, rsp, rsi) = (kernel.kernel_load.0, BOOT_STACK, BOOT_PARAMS);
    Ok(first.set_regs(&kvm_regs { rip, rsp, rsi, rflags: 2, ..Default::default() })?)
}

/// Flat segments, and the first GiB mapped to itself.
fn enter_long_mode(memory: &GuestMemoryMmap, vcpu: &VcpuFd) -> Result<()> {
    const PRESENT_WRITABLE: u64 = 0x3;
    const LARGE: u64 = 0x80;
    let [top, middle, directory] = [0, 1, 2].map(|level| PAGE_TABLES + level * 4096);
    memory.write_obj(middle | PRESENT_WRITABLE, GuestAddress(top))?;
    memory.write_obj(directory | PRESENT_WRITABLE, GuestAddress(middle))?;
    for page in 0..512 {
        memory.write_obj(page << 21 | LARGE | PRESENT_WRITABLE, GuestAddress(directory + page * 8))?;
    }
    // The protocol wants code at selector 0x10 and data at 0x18.
    memory.write_obj([0u64, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff], GuestAddress(GDT))?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    (sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss) = (data, data, data, data, data);
    (sregs.gdt.base, sregs.gdt.limit) = (GDT, 31);
    sregs.cr3 = top;
    sregs.cr4 = 1 << 5; // physical address extension
    sregs.cr0 = 1 << 31 | 1 << 4 | 1; // paging, coprocessor, protection
    sregs.efer = 1 << 10 | 1 << 8; // long mode, active and enabled
    Ok(vcpu.set_sregs(&sregs)?)
}
