//! The guest's physical address space. Frozen states depend on it, so nothing here may move.

pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages: one for each level down to 2 MiB entries.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The last KiB of base memory, one of the places where Linux looks for the table.
pub const MP_TABLE: u64 = 0x9_fc00;
pub const HIGH_MEMORY: u64 = 1 << 20;

// The devices lie in the gap that RAM leaves.
pub const VIRTIO: u64 = 0xd000_0000;
pub const VIRTIO_STRIDE: u64 = 0x1000;
pub const VIRTIO_FIRST_IRQ: u32 = 5;
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel's virtualization needs for itself.
pub const TSS: usize = 0xfffb_d000;

pub const SERIAL_PORTS: std::ops::Range<u16> = 0x3f8..0x400;
pub const SERIAL_IRQ: u32 = 4;
