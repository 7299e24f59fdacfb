//! NRI's form of resources.

use cgwarden_model::setting::Resources;
use cgwarden_proto::nri::{LinuxCpu, LinuxMemory, LinuxResources, OptionalInt64};

/// On v2 the sum of memory and swap is left out: kubelet overrides it with a unified value that
/// NRI does not show.
pub fn read(wire: Option<LinuxResources>, is_v1: bool) -> Resources {
    let LinuxResources { memory, cpu, hugepage_limits, unified } = wire.unwrap_or_default();
    let (memory, cpu) = (memory.unwrap_or_default(), cpu.unwrap_or_default());
    let number = |number: Option<OptionalInt64>| number.unwrap_or_default().value;
    Resources {
        cpu_period: number(cpu.period),
        cpu_quota: number(cpu.quota),
        cpu_shares: number(cpu.shares),
        memory: number(memory.limit),
        memory_and_swap: number(memory.swap.filter(|_| is_v1)),
        oom_score_adj: 0,
        cpus: cpu.cpus,
        mems: cpu.mems,
        hugepages: hugepage_limits
            .into_iter()
            .map(|limit| (limit.page_size, limit.limit))
            .collect(),
        unified,
    }
}

/// Only what we changed. Another plugin's claim on a field that we send fails the call.
pub fn edits(asked: &Resources, mut edited: Resources) -> LinuxResources {
    let ids = |asked: &String, edited: String| {
        Some(edited).filter(|ids| ids != asked).unwrap_or_default()
    };
    let cpu = LinuxCpu {
        shares: changed(asked.cpu_shares, edited.cpu_shares),
        quota: changed(asked.cpu_quota, edited.cpu_quota),
        period: changed(asked.cpu_period, edited.cpu_period),
        cpus: ids(&asked.cpus, edited.cpus),
        mems: ids(&asked.mems, edited.mems),
    };
    edited.unified.retain(|name, value| asked.unified.get(name) != Some(value));
    LinuxResources {
        memory: changed(asked.memory, edited.memory)
            .map(|limit| LinuxMemory { limit: Some(limit), swap: None }),
        cpu: Some(cpu).filter(|cpu| *cpu != LinuxCpu::default()),
        hugepage_limits: Vec::new(),
        unified: edited.unified,
    }
}

pub fn changed(asked: i64, value: i64) -> Option<OptionalInt64> {
    (asked != value).then_some(OptionalInt64 { value })
}
