//! The facts about this machine that values depend on.

use std::collections::BTreeMap;

use super::{Controller, Device, File, IdSet};

/// The properties of this node that the values of settings depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The controllers that are mounted as cgroup v1.
    pub v1: Vec<Controller>,
    /// The size of a memory page, in bytes.
    pub page_size: u64,
    /// The size of the memory, in bytes.
    pub memory: u64,
    /// The online CPUs.
    pub cpus: IdSet,
    /// The online memory nodes.
    pub mems: IdSet,
    /// Whether cgroup v2 refuses to change a cpuset that does not cover its children's, as it does
    /// before Linux 5.17.
    pub children_restrict_cpusets: bool,
    /// Whether the node has swap space.
    pub has_swap: bool,
    /// The disks whose weights are in effect, because `io.cost.qos` is enabled for them.
    pub io_cost_disks: Vec<Device>,
    /// The disks that use the BFQ scheduler.
    pub bfq_disks: Vec<Device>,
    /// The disks whose scheduler orders requests by their priority class.
    pub io_priority_disks: Vec<Device>,
    /// For each device that a policy names, its whole disk or the reason why none was found.
    pub disks: BTreeMap<String, Result<Device, String>>,
}

impl Node {
    /// Returns whether the file's controller is mounted as cgroup v1.
    pub fn is_v1(&self, file: File) -> bool {
        self.v1.contains(&file.controller())
    }
}

#[cfg(any(test, feature = "examples"))]
impl Node {
    /// Returns a cgroup v2 node with eight CPUs and swap, for tests.
    pub fn example_v2() -> Self {
        Self {
            v1: Vec::new(),
            page_size: 4096,
            memory: 64 << 30,
            cpus: (0..8).collect(),
            mems: IdSet::from_iter([0]),
            children_restrict_cpusets: false,
            has_swap: true,
            io_cost_disks: Vec::new(),
            bfq_disks: Vec::new(),
            io_priority_disks: Vec::new(),
            disks: BTreeMap::new(),
        }
    }

    /// Returns the same node with every controller on cgroup v1.
    pub fn example_v1() -> Self {
        Self { v1: Controller::ALL.to_vec(), ..Self::example_v2() }
    }
}
