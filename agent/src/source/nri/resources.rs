//! Converts resources from and to NRI's messages.

use cgwarden_model::setting::Resources;
use cgwarden_proto::nri::{LinuxCpu, LinuxMemory, LinuxResources, OptionalInt64};

/// Converts NRI's resources. On cgroup v2 the limit on memory plus swap is left out, because
/// kubelet overrides it with a unified value that NRI does not show.
pub fn read(wire: Option<LinuxResources>, is_v1: bool) -> Resources {
    let LinuxResources { memory, cpu, hugepage_limits, unified } = wire.unwrap_or_default();
    let (memory, cpu) = (memory.unwrap_or_default(), cpu.unwrap_or_default());
    let number = |number: Option<OptionalInt64>| number.unwrap_or_default().value;
    Resources {
        cpu_period: number(cpu.period),
        cpu_quota: number(cpu.quota),
        cpu_shares: number(cpu.shares),
        memory: number(memory.limit),
        memory_and_swap: if is_v1 { number(memory.swap) } else { 0 },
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

/// Returns only the fields that the agent changed. The runtime fails the call if two plugins set
/// the same field.
pub fn edits(requested: &Resources, mut edited: Resources) -> LinuxResources {
    let ids = |requested: &String, edited: String| {
        if edited == *requested { String::new() } else { edited }
    };
    let cpu = LinuxCpu {
        shares: changed(requested.cpu_shares, edited.cpu_shares),
        quota: changed(requested.cpu_quota, edited.cpu_quota),
        period: changed(requested.cpu_period, edited.cpu_period),
        cpus: ids(&requested.cpus, edited.cpus),
        mems: ids(&requested.mems, edited.mems),
    };
    edited.unified.retain(|name, value| requested.unified.get(name) != Some(value));
    LinuxResources {
        memory: changed(requested.memory, edited.memory)
            .map(|limit| LinuxMemory { limit: Some(limit), swap: None }),
        cpu: if cpu == LinuxCpu::default() { None } else { Some(cpu) },
        hugepage_limits: Vec::new(),
        unified: edited.unified,
    }
}

pub fn changed(requested: i64, value: i64) -> Option<OptionalInt64> {
    (requested != value).then_some(OptionalInt64 { value })
}
