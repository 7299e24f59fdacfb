//! What Koordinator's labels and annotations say about one pod.

use super::Intent;
use crate::{
    policy::{NodeInfo, Subject},
    setting::{Bandwidth, DEFAULT_PERIOD, File, Limit, MIN_QUOTA, Settings, Value},
};

/// Computes Koordinator's rules for one pod.
pub struct Koordinator<'a> {
    /// The pod, or one of its containers.
    pub subject: &'a Subject<'a>,
    /// The node's topology, allocatable memory and CPU normalization ratio.
    pub node: &'a NodeInfo,
    /// Whether memory is bound to the NUMA nodes that the scheduler chose.
    pub binds_memory: bool,
}

/// A container that is in the pod, or is being created in it.
pub struct Member<'a> {
    /// The container's name.
    pub name: &'a str,
    /// The runtime's claims on the container.
    pub runtime: &'a Settings,
}

impl Koordinator<'_> {
    pub(super) fn intent(&self) -> &Intent {
        &self.subject.annotations.koordinator
    }

    /// Returns the pod's Koordinator QoS class, such as `LS` or `BE`, or "" if it has none.
    pub(super) fn class(&self) -> &str {
        self.subject.labels.get("koordinator.sh/qosClass").map_or("", String::as_str)
    }

    /// Returns whether the scheduler gave the pod exclusive CPUs. Such a pod gets no quota, which
    /// could only throttle it.
    pub(super) fn is_pinned(&self) -> bool {
        !self.intent().placement.cpuset.is_empty()
    }

    /// Divides a quota by the node's normalization ratio, so that a faster node gives less CPU time
    /// for the same limit.
    pub(super) fn normalized(&self, bandwidth: Bandwidth) -> Bandwidth {
        match (bandwidth.quota, self.node.cpu_ratio) {
            (Some(Limit::At(quota)), Some(ratio @ 1001..)) => {
                let quota = quota.saturating_mul(1000).div_ceil(ratio).max(MIN_QUOTA);
                Bandwidth { quota: Some(Limit::At(quota)), ..bandwidth }
            }
            _ => bandwidth,
        }
    }
}

/// Returns the runtime's quota, scaled to the default period.
pub(super) fn quota_of(runtime: &Settings) -> Limit {
    let given = runtime.get(&File::CpuMax.into()).and_then(Value::bandwidth);
    given.unwrap_or_default().quota_per(DEFAULT_PERIOD)
}

pub(super) fn bandwidth(quota: Limit) -> Value {
    Value::Bandwidth(Bandwidth::new(quota, DEFAULT_PERIOD))
}
