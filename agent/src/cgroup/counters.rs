//! The counters that show how a workload fares under its limits.

use std::time::Duration;

use cgwarden_model::setting::Controller;

use super::{ManagedDir, Tree, hierarchy::entry};

/// What `cpu.stat` counts. Periods only count while a cgroup with a quota has work to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuCounters {
    /// This is `None` on v1 without the `cpuacct` controller.
    pub used: Option<Duration>,
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled: Duration,
    /// The periods in which burst was used. This is `None` before Linux 5.16.
    pub bursts: Option<u64>,
}

pub fn cpu(tree: &Tree, directory: &str) -> CpuCounters {
    let text = tree.of(Controller::Cpu).and_then(|cpu| cpu.read(directory, "cpu.stat").ok());
    let stat = |name| entry(text.as_ref()?, name);
    let used_on_v1 =
        || tree.hierarchies.iter().find_map(|any| any.number(directory, "cpuacct.usage"));
    let throttled = stat("throttled_usec").map(Duration::from_micros);
    CpuCounters {
        used: (stat("usage_usec").map(Duration::from_micros))
            .or_else(|| used_on_v1().map(Duration::from_nanos)),
        periods: stat("nr_periods").unwrap_or(0),
        throttled_periods: stat("nr_throttled").unwrap_or(0),
        throttled: throttled
            .or(stat("throttled_time").map(Duration::from_nanos))
            .unwrap_or_default(),
        bursts: stat("nr_bursts"),
    }
}

/// Returns the counters of a container. With crun either of its two cgroups can be the one that
/// is throttled, so the higher counts are taken.
pub fn cpu_of_container(tree: &Tree, directories: &[ManagedDir]) -> CpuCounters {
    let all = directories.iter().map(|directory| cpu(tree, directory));
    let higher = |outer: CpuCounters, inner: CpuCounters| CpuCounters {
        used: outer.used,
        periods: outer.periods.max(inner.periods),
        throttled_periods: outer.throttled_periods.max(inner.throttled_periods),
        throttled: outer.throttled.max(inner.throttled),
        bursts: outer.bursts.max(inner.bursts),
    };
    all.reduce(higher).unwrap_or_default()
}

/// Returns the most memory that the cgroup has held, with its page cache. On v2 that needs Linux 5.19.
pub fn peak_memory(tree: &Tree, directory: &str) -> Option<u64> {
    let memory = tree.of(Controller::Memory)?;
    memory.number(directory, if memory.is_v1 { "memory.max_usage_in_bytes" } else { "memory.peak" })
}

/// Returns one counter of `memory.events`, which includes the cgroups below.
pub fn memory_event(tree: &Tree, directory: &str, name: &str) -> Option<u64> {
    tree.of(Controller::Memory)?.entry(directory, "memory.events", name)
}

/// Returns the pages that reclaim has taken from a cgroup on v2, and those of its page cache that
/// it has had to read again.
pub fn reclaimed_pages(tree: &Tree, directory: &str) -> Option<(u64, u64)> {
    let memory = tree.of(Controller::Memory).filter(|memory| !memory.is_v1)?;
    let text = memory.read(directory, "memory.stat").ok()?;
    Some((entry(&text, "pgsteal")?, entry(&text, "workingset_refault_file")?))
}

/// Returns the total time in which some process of the cgroup waited for memory, if there is PSI.
pub fn time_waited_for_memory(tree: &Tree, directory: &str) -> Option<Duration> {
    let text = tree.of(Controller::Memory)?.read(directory, "memory.pressure").ok()?;
    let total = text.lines().next()?.rsplit_once("total=")?.1.parse().ok()?;
    Some(Duration::from_micros(total))
}
