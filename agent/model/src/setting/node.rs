//! The facts about this machine that values depend on.

use std::collections::BTreeMap;

use super::{Controller, Device, File, IdSet};

/// What is known of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The controllers that are mounted as cgroup v1.
    pub v1: Vec<Controller>,
    pub page_size: u64,
    /// The online CPUs.
    pub cpus: IdSet,
    /// The online memory nodes.
    pub mems: IdSet,
    pub has_swap: bool,
    /// The disk behind each device that a policy names, or why there is none.
    pub disks: BTreeMap<String, Result<Device, String>>,
}

impl Node {
    pub fn is_v1(&self, file: File) -> bool {
        self.v1.contains(&file.controller())
    }
}

#[cfg(any(test, feature = "examples"))]
impl Node {
    pub fn example_v2() -> Self {
        Self {
            v1: Vec::new(),
            page_size: 4096,
            cpus: "0-7".parse().unwrap(),
            mems: "0".parse().unwrap(),
            has_swap: true,
            disks: BTreeMap::new(),
        }
    }

    pub fn example_v1() -> Self {
        Self { v1: Controller::ALL.to_vec(), ..Self::example_v2() }
    }
}
