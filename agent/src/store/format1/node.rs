//! The values in the `meta` table that describe the whole node.

use std::collections::BTreeMap;

use cgwarden_model::{
    policy::{
        NodeInfo,
        koordinator::{Pool, Topology},
    },
    setting::{Curve, IdSet},
};
use serde::{Deserialize, Serialize};

use crate::{clock::Time, plan::Pause};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CurveRecord {
    Linear,
    Quadratic,
}

impl From<Curve> for CurveRecord {
    fn from(curve: Curve) -> Self {
        match curve {
            Curve::Linear => Self::Linear,
            Curve::Quadratic => Self::Quadratic,
        }
    }
}

impl From<CurveRecord> for Curve {
    fn from(record: CurveRecord) -> Self {
        match record {
            CurveRecord::Linear => Self::Linear,
            CurveRecord::Quadratic => Self::Quadratic,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PauseRecord {
    Until(Time),
    Restored,
}

impl From<Pause> for PauseRecord {
    fn from(pause: Pause) -> Self {
        match pause {
            Pause::Until(end) => Self::Until(end),
            Pause::Restored => Self::Restored,
        }
    }
}

impl From<PauseRecord> for Pause {
    fn from(record: PauseRecord) -> Self {
        match record {
            PauseRecord::Until(end) => Self::Until(end),
            PauseRecord::Restored => Self::Restored,
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    labels: BTreeMap<String, String>,
    allocatable_memory: Option<u64>,
    cpu_ratio: Option<u64>,
    topology: Option<TopologyRecord>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct TopologyRecord {
    shared: Vec<PoolRecord>,
    best_effort: Vec<PoolRecord>,
    system: IdSet,
    is_static: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct PoolRecord {
    node: u8,
    cpuset: IdSet,
}

impl From<&NodeInfo> for NodeRecord {
    fn from(info: &NodeInfo) -> Self {
        let NodeInfo { labels, allocatable_memory, cpu_ratio, topology } = info.clone();
        let pools = |pools: Vec<Pool>| {
            pools.into_iter().map(|Pool { node, cpuset }| PoolRecord { node, cpuset }).collect()
        };
        let topology =
            topology.map(|Topology { shared, best_effort, system, is_static }| TopologyRecord {
                shared: pools(shared),
                best_effort: pools(best_effort),
                system,
                is_static,
            });
        Self { labels, allocatable_memory, cpu_ratio, topology }
    }
}

impl From<NodeRecord> for NodeInfo {
    fn from(NodeRecord { labels, allocatable_memory, cpu_ratio, topology }: NodeRecord) -> Self {
        let pools = |pools: Vec<PoolRecord>| {
            pools.into_iter().map(|PoolRecord { node, cpuset }| Pool { node, cpuset }).collect()
        };
        let topology = topology.map(|TopologyRecord { shared, best_effort, system, is_static }| {
            Topology { shared: pools(shared), best_effort: pools(best_effort), system, is_static }
        });
        Self { labels, allocatable_memory, cpu_ratio, topology }
    }
}
