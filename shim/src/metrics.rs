//! A container's cgroup files, as the guest gives them, turned into containerd's metrics.

use std::collections::BTreeMap;

use containerd_shim::protos::cgroups_v2::metrics::{CPUStat, MemoryEvents, MemoryStat, Metrics, PidsStat};

pub const PACKAGE: &str = "io.containerd.cgroups.v2";
pub const FILES: &[&str] = &[
    "cpu.stat",
    "memory.current",
    "memory.events",
    "memory.max",
    "memory.peak",
    "memory.stat",
    "pids.current",
    "pids.max",
];

/// Fills a message from the lines `name value` of a file, by the names of its fields.
macro_rules! keyed {
    ($message:ident from $text:expr; $($field:ident)*) => {
        $message { $($field: keyed_value($text, stringify!($field)),)* ..Default::default() }
    };
}

/// What is missing or garbled counts as zero.
pub fn parse(files: &BTreeMap<String, String>) -> Metrics {
    let text = |name: &str| files.get(name).map_or("", String::as_str);
    let single = |name| number(text(name));
    let cpu = keyed!(CPUStat from text("cpu.stat");
        usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec);
    let memory = MemoryStat {
        usage: single("memory.current"),
        usage_limit: single("memory.max"),
        max_usage: single("memory.peak"),
        ..keyed!(MemoryStat from text("memory.stat");
            anon file kernel_stack slab sock shmem file_mapped file_dirty file_writeback anon_thp inactive_anon
            active_anon inactive_file active_file unevictable slab_reclaimable slab_unreclaimable pgfault pgmajfault)
    };
    let memory_events = keyed!(MemoryEvents from text("memory.events"); low high max oom oom_kill oom_group_kill);
    let pids = PidsStat { current: single("pids.current"), limit: single("pids.max"), ..Default::default() };
    Metrics {
        cpu: Some(cpu).into(),
        memory: Some(memory).into(),
        memory_events: Some(memory_events).into(),
        pids: Some(pids).into(),
        ..Default::default()
    }
}

/// Counts processor time from `start` on, or a clone's first sample would show all of its source's.
pub fn since(start: &Metrics, mut now: Metrics) -> Metrics {
    let (start, cpu) = (&start.cpu, now.cpu.mut_or_insert_default());
    macro_rules! subtract {
        ($($field:ident)*) => { $(cpu.$field = cpu.$field.saturating_sub(start.$field);)* };
    }
    subtract!(usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec);
    now
}

fn keyed_value(text: &str, key: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).map_or(0, number)
}

fn number(text: &str) -> u64 {
    match text.trim() {
        "max" => u64::MAX,
        digits => digits.parse().unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p9_a_clone_counts_processor_time_from_its_start() {
        let sample = |usage: u64| parse(&[("cpu.stat".into(), format!("usage_usec {usage}"))].into());
        assert_eq!([70, 30].map(|usage| since(&sample(50), sample(usage)).cpu.usage_usec), [20, 0]);
    }

    #[test]
    fn files_fill_the_fields_of_their_names() {
        let files = [
            ("cpu.stat", "usage_usec 70\nuser_usec 50\n"),
            ("memory.stat", "anon_thp 1\nanon 2\nfile -3\n"),
            ("memory.events", "oom 4\noom_kill 5\n"),
            ("memory.current", "4096\n"),
            ("memory.max", "max\n"),
        ];
        let metrics = parse(&files.map(|(name, text)| (name.into(), text.into())).into());
        assert_eq!((metrics.cpu.usage_usec, metrics.memory_events.oom_kill, metrics.pids.current), (70, 5, 0));
        let memory = metrics.memory;
        assert_eq!((memory.anon, memory.file, memory.usage, memory.usage_limit), (2, 0, 4096, u64::MAX));
    }
}
