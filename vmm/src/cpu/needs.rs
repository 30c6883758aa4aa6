//! Whether this node's processor has all that a stored guest was told of.

use anyhow::{Result, ensure};
use kvm_bindings::{CpuId, kvm_cpuid_entry2};

const REGISTERS: [&str; 4] = ["eax", "ebx", "ecx", "edx"];
const ALL: u32 = u32::MAX;
const SAVE_AREA: u32 = 0xd;

/// By leaf and subleaf, the bits of each register that promise a feature.
const FEATURES: &[(u32, u32, [u32; 4])] = &[
    (1, 0, [0, 0, ALL, ALL]),
    (7, 0, [0, ALL, ALL, ALL]),
    (7, 1, [ALL, 0, 0, ALL]),
    (SAVE_AREA, 0, [ALL, 0, 0, ALL]),
    (SAVE_AREA, 1, [ALL, 0, ALL, ALL]),
    (0x4000_0001, 0, [ALL, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, ALL, ALL]),
    (0x8000_0007, 0, [0, 0, 0, ALL]),
    (0x8000_0008, 0, [0, ALL, 0, 0]),
];

/// Those by which the processors of a fleet commonly differ: leaf, register, bit and name, all in subleaf 0.
const NAMES: &[(u32, usize, u32, &str)] = &[
    (1, 2, 12, "FMA"),
    (1, 2, 25, "AES"),
    (1, 2, 28, "AVX"),
    (7, 1, 5, "AVX2"),
    (7, 1, 8, "BMI2"),
    (7, 1, 11, "RTM"),
    (7, 1, 16, "AVX512F"),
    (7, 1, 29, "SHA"),
    (7, 2, 3, "PKU"),
    (7, 2, 9, "VAES"),
    (7, 2, 11, "AVX512VNNI"),
    (7, 2, 16, "LA57"),
];

pub fn check(needed: &CpuId, offered: &CpuId) -> Result<()> {
    let [old, new] = [needed, offered].map(vendor);
    ensure!(old == new, "it ran on a processor of {old:?}, and this node's is of {new:?}");
    let mut missing = Vec::new();
    for &(function, index, masks) in FEATURES {
        let [old, new] = [needed, offered].map(|cpuid| leaf(cpuid, function, index));
        for (register, bit) in (0..4).flat_map(|register| (0..32).map(move |bit| (register, bit))) {
            if old[register] & !new[register] & masks[register] & 1 << bit != 0 {
                let named = NAMES.iter().find(|it| (it.0, 0, it.1, it.2) == (function, index, register, bit));
                let place = || format!("CPUID {function:#x}.{index} {} bit {bit}", REGISTERS[register]);
                missing.push(named.map_or_else(place, |it| it.3.into()));
            }
        }
    }
    ensure!(missing.is_empty(), "this node's processor lacks {}", missing.join(", "));
    let components = (2..32).filter(|&component| leaf(needed, SAVE_AREA, 0)[0] >> component & 1 == 1);
    for component in components {
        let [old, new] = [needed, offered].map(|cpuid| leaf(cpuid, SAVE_AREA, component));
        ensure!(old[..2] == new[..2], "this node's processor keeps part {component} of its vector state elsewhere");
    }
    Ok(())
}

fn leaf(cpuid: &CpuId, function: u32, index: u32) -> [u32; 4] {
    let found = cpuid.as_slice().iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
    found.map_or([0; 4], |&kvm_cpuid_entry2 { eax, ebx, ecx, edx, .. }| [eax, ebx, ecx, edx])
}

fn vendor(cpuid: &CpuId) -> String {
    let [_, ebx, ecx, edx] = leaf(cpuid, 0, 0);
    String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn processor(vendor: &[u8; 4], features: u32) -> CpuId {
        let leaf = |function, ebx| kvm_cpuid_entry2 { function, ebx, ..Default::default() };
        CpuId::from_entries(&[leaf(0, u32::from_le_bytes(*vendor)), leaf(7, features)]).unwrap()
    }

    #[test]
    fn s8_what_is_missing_is_named_and_more_does_no_harm() {
        let guest = processor(b"Auth", 1 << 5 | 1 << 3);
        check(&guest, &processor(b"Auth", ALL)).unwrap();
        let refusal = |node| check(&guest, &node).unwrap_err().to_string();
        assert_eq!(refusal(processor(b"Auth", 0)), "this node's processor lacks CPUID 0x7.0 ebx bit 3, AVX2");
        assert!(refusal(processor(b"Genu", ALL)).contains("Genu"));
    }
}
