//! Reads and writes all of a vCPU's state. The order of the calls matters in both directions.

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

/// Nodes calibrate their counters anew at each boot. A guest's clock is kept right across so small a difference.
const TSC_TOLERANCE_PPM: u64 = 1000;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const MISC_ENABLE: u32 = 0x1a0;

/// The registers that a guest with our CPUID can change, in the order that they are restored.
const MSRS: &[u32] = &[
    0x10,  // time-stamp counter
    0x3a,  // feature control
    0x3b,  // TSC adjustment
    0x48,  // speculation control
    0xe1,  // UMWAIT control
    0x122, // TSX control
    0x140, // CPUID faulting
    0x174, // SYSENTER code segment
    0x175, // SYSENTER stack
    0x176, // SYSENTER entry
    MISC_ENABLE,
    0x277, // page attribute table
    MTRR_DEFAULT_TYPE,
    0xda0,       // supervisor XSAVE components
    0xc000_0081, // SYSCALL segments
    0xc000_0082, // SYSCALL entry
    0xc000_0083, // 32-bit SYSCALL entry
    0xc000_0084, // SYSCALL flag mask
    0xc000_0102, // kernel GS base
    0xc000_0103, // RDTSCP's CPU number
    0xc001_0015, // AMD hardware configuration
    0xc001_011f, // AMD speculation control
    0xc001_1029, // AMD serialising LFENCE
    0x4b56_4d01, // kvmclock
    0x4b56_4d03, // steal time
    0x4b56_4d04, // paravirtual end of interrupt
    0x4b56_4d05, // halt polling
    0x6e0,       // TSC deadline: after the counter that it refers to
];

pub struct Vcpu {
    pub fd: VcpuFd,
    cpuid: CpuId,
    /// The rate of the time-stamp counter, as the guest has measured it.
    tsc_khz: u32,
    /// Those of [`MSRS`] that this host has.
    msrs: Msrs,
}

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    cpuid: CpuId,
    tsc_khz: u32,
    run_state: kvm_mp_state,
    msrs: Msrs,
    registers: kvm_regs,
    segments: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    events: kvm_vcpu_events,
}

impl Vcpu {
    pub fn new(kvm: &Kvm, vm: &VmFd, id: u8, count: u8) -> Result<Self> {
        let fd = vm.create_vcpu(id.into()).context("cannot create a vCPU")?;
        let cpuid = super::cpuid::for_vcpu(kvm, id, count)?;
        fd.set_cpuid2(&cpuid).context("cannot set the vCPU's features")?;
        // KVM delivers no interrupt to a new vCPU until some APIC changes, which in a running guest none may.
        fd.set_lapic(&fd.get_lapic()?)?;

        let mut msrs = Msrs::new(0)?;
        for &index in MSRS {
            let mut one = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }])?;
            let readable = fd.get_msrs(&mut one)? == 1;
            // What firmware would have turned on: write-back caching, and fast string operations.
            one.as_mut_slice()[0].data |= match index {
                MTRR_DEFAULT_TYPE => 1 << 11 | 6,
                MISC_ENABLE => 1,
                _ => 0,
            };
            if readable && fd.set_msrs(&one)? == 1 {
                msrs.push(one.as_slice()[0])?;
            }
        }
        Ok(Self { tsc_khz: fd.get_tsc_khz()?, fd, cpuid, msrs })
    }

    /// Every vCPU of the VM has to be parked, or an interrupt between two of them could be lost.
    pub fn save(&self) -> Result<VcpuState> {
        // First, because it makes the vCPU take pending start-up signals.
        let run_state = self.fd.get_mp_state()?;
        // Before the APIC: a timer that fires in between then shows twice, rather than never.
        let mut msrs = self.msrs.clone();
        let read = self.fd.get_msrs(&mut msrs)?;
        all_done(&msrs, read)?;
        Ok(VcpuState {
            cpuid: self.cpuid.clone(),
            tsc_khz: self.tsc_khz,
            run_state,
            msrs,
            registers: self.fd.get_regs()?,
            segments: self.fd.get_sregs()?,
            xsave: self.fd.get_xsave()?,
            xcrs: self.fd.get_xcrs()?,
            debug: self.fd.get_debug_regs()?,
            apic: self.fd.get_lapic()?,
            events: self.fd.get_vcpu_events()?,
        })
    }

    pub fn restore(vm: &VmFd, id: u8, state: &VcpuState) -> Result<Self> {
        let fd = vm.create_vcpu(id.into()).context("cannot create a vCPU")?;
        keep_tsc_rate(vm, &fd, state.tsc_khz)?;
        fd.set_cpuid2(&state.cpuid)?;
        fd.set_mp_state(state.run_state)?;
        fd.set_regs(&state.registers)?;
        // Before the APIC, whose mode it sets.
        fd.set_sregs(&state.segments)?;
        // SAFETY: the kernel reads more than this structure only for a process that asked for larger
        // vector state with `arch_prctl`, which the jail forbids.
        unsafe { fd.set_xsave(&state.xsave) }?;
        fd.set_xcrs(&state.xcrs)?;
        fd.set_debug_regs(&state.debug)?;
        // Before the MSRs: an APIC that is not in deadline mode ignores the deadline.
        fd.set_lapic(&state.apic)?;
        all_done(&state.msrs, fd.set_msrs(&state.msrs)?)?;
        // Last, because setting the registers clears pending exceptions.
        fd.set_vcpu_events(&state.events)?;
        Ok(Self { fd, cpuid: state.cpuid.clone(), tsc_khz: state.tsc_khz, msrs: state.msrs.clone() })
    }
}

impl VcpuState {
    pub fn check_needs(&self, kvm: &Kvm, count: u8) -> Result<()> {
        super::needs::check(&self.cpuid, &super::cpuid::for_vcpu(kvm, 0, count)?)
    }
}

fn keep_tsc_rate(vm: &VmFd, vcpu: &VcpuFd, khz: u32) -> Result<()> {
    let own = vcpu.get_tsc_khz()?;
    if own != khz {
        let is_near = u64::from(own.abs_diff(khz)) * 1_000_000 <= u64::from(own) * TSC_TOLERANCE_PPM;
        let is_scaled = khz > 0 && vm.check_extension(Cap::TscControl) && vcpu.set_tsc_khz(khz).is_ok();
        ensure!(
            is_scaled || is_near,
            "its TSC ran at {khz} kHz, and this node's, at {own} kHz, cannot be scaled to that"
        );
    }
    Ok(())
}

/// KVM stops at the first register that it refuses, and only says how far it got.
fn all_done(msrs: &Msrs, done: usize) -> Result<()> {
    match msrs.as_slice().get(done) {
        Some(refused) => bail!("KVM refuses model-specific register {:#x}", refused.index),
        None => Ok(()),
    }
}
