//! What a clone costs its host.

use std::time::Duration;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};

use crate::job::Sample;

/// For clones to finish what they do just after their start.
const SETTLE: Duration = Duration::from_secs(3);
/// About what the largest trial uses.
const WARM_MIB: usize = 3 << 10;

/// The whole node's, in MiB.
pub struct Usage {
    /// Nested page tables, KVM's tables for each memory slot, and kernel stacks. No process shows these.
    kernel: f64,
    /// All but free memory and the cache of disk files.
    used: f64,
}

impl Usage {
    pub fn read() -> Result<Self> {
        let sum = |names| read_sum("/proc/meminfo", names);
        Ok(Self {
            kernel: sum(&["SecPageTables", "VmallocUsed"])?,
            used: sum(&["MemTotal", "Shmem"])? - sum(&["MemFree", "Buffers", "Cached"])?,
        })
    }
}

/// Each clone is given by its processes, the monitor first, and all were made since `before`.
pub async fn footprints(before: Usage, clones: &[Vec<u32>]) -> Result<Vec<Sample>> {
    tokio::time::sleep(SETTLE).await;
    let (after, count) = (Usage::read()?, clones.len() as f64);
    let kernel = (after.kernel - before.kernel) / count;
    let footprint = |processes: &Vec<u32>| {
        let mut sample = Sample::new(kernel)
            .note("KVM and stacks (MiB)", kernel)
            .note("growth of the node's use (MiB)", (after.used - before.used) / count);
        let mut tables = 0.0;
        for (pid, part) in processes.iter().zip(["monitor", "shim"]) {
            let private = read_sum(&format!("/proc/{pid}/smaps_rollup"), &["Private_Clean", "Private_Dirty"])?;
            tables += read_sum(&format!("/proc/{pid}/status"), &["VmPTE"])?;
            sample.value += private;
            sample = sample.note(&format!("{part} (MiB)"), private);
        }
        sample.value += tables;
        Ok(sample.note("page tables (MiB)", tables))
    };
    clones.iter().map(footprint).collect()
}

/// Where the node is itself a VM, its host backs each page at the first touch, which is slow.
/// Without this, whichever side first needs much memory would pay for it.
pub fn warm_up() -> Result<()> {
    let mib = (read_sum("/proc/meminfo", &["MemFree"])? as usize / 2).min(WARM_MIB);
    let memory = MmapMut::map_anon(mib << 20)?;
    memory.advise(Advice::HugePage)?;
    Ok(memory.advise(Advice::PopulateWrite)?)
}

fn read_sum(path: &str, names: &[&str]) -> Result<f64> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    names.iter().map(|name| mib(&text, name).with_context(|| format!("{path} has no {name}"))).sum()
}

fn mib(text: &str, name: &str) -> Option<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let text = "SwapCached:  1024 kB\nShmemHugePages:  2048 kB\nShmem:\t512 kB\n";
        assert_eq!([mib(text, "Shmem"), mib(text, "Cached")], [Some(0.5), None]);
    }
}
