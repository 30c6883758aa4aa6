//! The MultiProcessor Specification 1.4 table, which tells Linux its CPUs and interrupt lines without ACPI.

use crate::layout::{IOAPIC, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const POINTER_BYTES: u32 = 16;
const HEADER_BYTES: usize = 44;
const ISA_INTERRUPTS: u8 = 16;

/// The floating pointer, followed by the table that it points to.
pub fn build(vcpus: u8) -> Vec<u8> {
    let ioapic_id = vcpus;
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..vcpus {
        let enabled_and_boots = if id == 0 { 3 } else { 1 };
        entries.push([&[0, id, 0x14, enabled_and_boots][..], &[0; 16]].concat());
    }
    entries.push([&[1, 0][..], b"ISA   "].concat());
    entries.push([[2, ioapic_id, 0x11, 1], IOAPIC.to_le_bytes()].concat());
    entries.extend((0..ISA_INTERRUPTS).map(|irq| vec![3, 0, 0, 0, 0, irq, ioapic_id, irq]));
    // The local interrupt pins: the legacy controller on the first CPU, and NMI on all.
    entries.extend([vec![4, 3, 0, 0, 0, 0, 0, 0], vec![4, 1, 0, 0, 0, 0, 0xff, 1]]);
    let body = entries.concat();

    let mut table = [
        b"PCMP".as_slice(),
        &((HEADER_BYTES + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"tiffin  microVM     ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);

    let address = MP_TABLE as u32 + POINTER_BYTES;
    let mut pointer = [b"_MP_".as_slice(), &address.to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

/// The byte that makes the sum zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0u8, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_sums_to_zero_and_fits_its_kib() {
        let bytes = build(tiffin_proto::monitor::MAX_VCPUS);
        let (pointer, table) = bytes.split_at(POINTER_BYTES as usize);
        assert_eq!((checksum(pointer), checksum(table)), (0, 0));
        assert_eq!(usize::from(u16::from_le_bytes([table[4], table[5]])), table.len());
        assert!(bytes.len() <= 1024);
    }
}
