//! What the guest learns about its CPU: the host's features, less those whose state a freeze would lose.

use anyhow::Result;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

const TOPOLOGY: u32 = 0xb;

/// For vCPU `id` of one package with `count` cores.
pub fn for_vcpu(kvm: &Kvm, id: u8, count: u8) -> Result<CpuId> {
    let (id, count) = (u32::from(id), u32::from(count));
    let core_bits = count.next_power_of_two().trailing_zeros();
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    // Performance counters, and descriptions of the host's topology.
    cpuid.retain(|leaf| ![0xa, TOPOLOGY, 0x1f, 0x8000_001e, 0x8000_0022].contains(&leaf.function));
    for leaf in cpuid.as_mut_slice() {
        match (leaf.function, leaf.index) {
            (1, _) => {
                leaf.ebx = leaf.ebx & 0xffff | id << 24 | 1 << core_bits << 16;
                leaf.ecx &= !(1 << 5 | 1 << 15); // nested VMX, performance capabilities
                leaf.ecx |= 1 << 31 | u32::from(kvm.check_extension(Cap::TscDeadlineTimer)) << 24; // hypervisor
                leaf.edx |= 1 << 28; // the core count above is valid
            }
            // Only the third cache level is shared.
            (4 | 0x8000_001d, _) => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { count - 1 } else { 0 };
                let cores = if leaf.function == 4 { count - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
            }
            (7, 0) => {
                leaf.ebx &= !(1 << 2); // enclaves
                leaf.ecx &= !(1 << 7); // shadow stacks
                leaf.edx &= !(1 << 20); // indirect branch tracking
            }
            (7, 1) => leaf.eax &= !(1 << 17), // flexible return and event delivery
            // A fault that is still to be reported would never be, in a clone.
            (0x4000_0001, _) => leaf.eax &= !(1 << 4 | 1 << 10 | 1 << 14),
            // Nested SVM, topology extensions, performance counters.
            (0x8000_0001, _) => leaf.ecx &= !(1 << 2 | 1 << 22 | 1 << 23),
            (0x8000_0008, _) => leaf.ecx = core_bits << 12 | (count - 1),
            _ => {}
        }
    }
    for (index, (eax, ebx)) in (0..).zip([(0, 1), (core_bits, count)]) {
        let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, (index + 1) << 8 | index);
        cpuid.push(kvm_cpuid_entry2 { function: TOPOLOGY, index, flags, eax, ebx, ecx, edx: id, padding: [0; 3] })?;
    }
    Ok(cpuid)
}
