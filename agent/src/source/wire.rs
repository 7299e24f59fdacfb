//! Converts the resources of the hook API and of CRI, which use the same message.

use cgwarden_model::setting::Resources;
use cgwarden_proto::hooks::{HugepageLimit, LinuxContainerResources};

pub fn from_wire(wire: LinuxContainerResources) -> Resources {
    Resources {
        cpu_period: wire.cpu_period,
        cpu_quota: wire.cpu_quota,
        cpu_shares: wire.cpu_shares,
        memory: wire.memory_limit_in_bytes,
        memory_and_swap: wire.memory_swap_limit_in_bytes,
        oom_score_adj: wire.oom_score_adj,
        cpus: wire.cpuset_cpus,
        mems: wire.cpuset_mems,
        hugepages: wire
            .hugepage_limits
            .into_iter()
            .map(|limit| (limit.page_size, limit.limit))
            .collect(),
        unified: wire.unified,
    }
}

pub fn to_wire(resources: Resources) -> LinuxContainerResources {
    LinuxContainerResources {
        cpu_period: resources.cpu_period,
        cpu_quota: resources.cpu_quota,
        cpu_shares: resources.cpu_shares,
        memory_limit_in_bytes: resources.memory,
        memory_swap_limit_in_bytes: resources.memory_and_swap,
        oom_score_adj: resources.oom_score_adj,
        cpuset_cpus: resources.cpus,
        cpuset_mems: resources.mems,
        hugepage_limits: resources
            .hugepages
            .into_iter()
            .map(|(page_size, limit)| HugepageLimit { page_size, limit })
            .collect(),
        unified: resources.unified,
    }
}
