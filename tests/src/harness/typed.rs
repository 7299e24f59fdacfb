//! Reads and writes cgroups through cgroups-rs.
//!
//! The agent and the rest of the harness were written together, so they could share a wrong file
//! name or format. cgroups-rs finds the hierarchies, and names and parses the files, on its own.

use cgroups_rs::fs::{
    self, cpu::CpuController, cpuset::CpuSetController, hierarchies, hugetlb::HugeTlbController,
    memory::MemController, pid::PidController,
};

use super::cgroup::Cgroup;

/// A cgroup as cgroups-rs sees it.
pub struct TypedCgroup(fs::Cgroup);

/// The settings that cgroups-rs can read on both cgroup versions.
///
/// Its memory getters turn a failed read into 0 or "no limit", so expect other values than those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypedLimits {
    pub quota: i64,
    pub period: u64,
    /// `cpu.weight` on v2, and `cpu.shares` on v1.
    pub weight: u64,
    /// Inclusive ranges of CPU ids.
    pub cpus: Vec<(u64, u64)>,
    /// Inclusive ranges of memory node ids.
    pub mems: Vec<(u64, u64)>,
    pub memory: i64,
    /// Swap alone on v2, and memory plus swap on v1.
    pub swap: i64,
    /// The limit on 2 MB huge pages, in bytes.
    pub huge: u64,
}

impl TypedCgroup {
    pub fn load(cgroup: &Cgroup) -> Self {
        Self(fs::Cgroup::load(hierarchies::auto(), cgroup.0.trim_start_matches('/')))
    }

    pub fn cpu(&self) -> &CpuController {
        self.0.controller_of().unwrap()
    }

    pub fn cpuset(&self) -> &CpuSetController {
        self.0.controller_of().unwrap()
    }

    pub fn memory(&self) -> &MemController {
        self.0.controller_of().unwrap()
    }

    pub fn hugetlb(&self) -> &HugeTlbController {
        self.0.controller_of().unwrap()
    }

    pub fn pids(&self) -> &PidController {
        self.0.controller_of().unwrap()
    }

    pub fn limits(&self) -> TypedLimits {
        let cpuset = self.cpuset().cpuset();
        TypedLimits {
            quota: self.cpu().cfs_quota().unwrap(),
            period: self.cpu().cfs_period().unwrap(),
            weight: self.cpu().shares().unwrap(),
            cpus: cpuset.cpus,
            mems: cpuset.mems,
            memory: self.memory().memory_stat().limit_in_bytes,
            swap: self.memory().memswap().limit_in_bytes,
            huge: self.hugetlb().limit_in_bytes("2MB").unwrap(),
        }
    }
}
