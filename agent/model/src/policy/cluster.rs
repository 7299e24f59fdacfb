//! The parts of the Pod and Node objects that claims depend on.

use std::collections::BTreeMap;

use super::koordinator::Topology;
use crate::setting::{
    Bandwidth, DEFAULT_PERIOD, File, Limit, MIN_QUOTA, Quantity, Settings, Value, shares_for,
};

/// A set of resource requests or limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    /// The CPU amount, in thousandths of a CPU.
    pub cpu: Option<u64>,
    /// The memory amount, in bytes.
    pub memory: Option<u64>,
    /// Koordinator's `kubernetes.io/batch-cpu`, in thousandths of a CPU.
    pub batch_cpu: Option<u64>,
    /// Koordinator's `kubernetes.io/batch-memory`, in bytes.
    pub batch_memory: Option<u64>,
}

impl Amounts {
    /// Parses quantities by resource name. An amount of 0 counts as absent.
    pub fn new(quantities: &BTreeMap<String, String>) -> Self {
        let get = |name: &str, convert: fn(&Quantity) -> u64| {
            Some(convert(&quantities.get(name)?.parse().ok()?)).filter(|amount| *amount > 0)
        };
        Self {
            cpu: get("cpu", Quantity::millis),
            memory: get("memory", Quantity::rounded_up),
            // This resource is already in thousandths, so "1k" is one CPU.
            batch_cpu: get("kubernetes.io/batch-cpu", Quantity::rounded_up),
            batch_memory: get("kubernetes.io/batch-memory", Quantity::rounded_up),
        }
    }
}

/// A container in a Pod spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    /// The container's name.
    pub name: String,
    /// Whether this is an init container that exits before the next one starts. A sidecar is not.
    pub is_init: bool,
    /// The container's resource requests.
    pub requests: Amounts,
    /// The container's resource limits.
    pub limits: Amounts,
}

/// The resources in a Pod spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSpec {
    /// The init containers and containers, in the order in which they start.
    pub containers: Vec<Declared>,
    /// The pod-level limits. They apply to each container that has no limit of its own.
    pub limits: Amounts,
    /// Whether kubelet has put off a resize, so that the spec's limits are not the ones in force.
    pub is_ahead: bool,
    /// The name of the pod's service account.
    pub service_account: Option<String>,
    /// Whether the condition of the agent's readiness gate is true. It is `None` if the pod does
    /// not list that gate.
    pub readiness_gate: Option<bool>,
}

impl PodSpec {
    /// Finds a container by name.
    pub fn container(&self, name: &str) -> Option<&Declared> {
        self.containers.iter().find(|container| container.name == name)
    }

    /// Returns the weight, CPU limit and memory limit that kubelet requests from the runtime for a
    /// container. Returns `None` if the container is unknown or a resize is pending.
    pub fn as_kubelet_asks(&self, name: &str) -> Option<Settings> {
        if self.is_ahead {
            return None;
        }
        let Declared { requests, limits, .. } = self.container(name)?;
        let cpu = limits.cpu.or(self.limits.cpu);
        // The API server defaults a missing request to the limit. A container that has a limit and
        // no request must therefore have requested 0.
        let default_request = if limits.cpu.is_some() { None } else { self.limits.cpu };
        let shares = shares_for(requests.cpu.or(default_request).unwrap_or(0));
        let values = [
            (File::CpuWeight, Some(Value::Shares(shares))),
            (File::CpuMax, cpu.map(|cpu| Value::Bandwidth(bandwidth_for(Limit::new(cpu))))),
            (File::MemoryMax, limits.memory.or(self.limits.memory).map(Value::number)),
        ];
        Some(values.into_iter().filter_map(|(file, value)| Some((file.into(), value?))).collect())
    }
}

/// Converts a CPU limit in thousandths of a CPU to a quota for the default period.
pub(super) fn bandwidth_for(millis: Limit) -> Bandwidth {
    Bandwidth::new(millis.scale(DEFAULT_PERIOD, 1000).max(Limit::At(MIN_QUOTA)), DEFAULT_PERIOD)
}

/// What the Kubernetes API says about this node. It is persisted, so that it still applies while
/// the API server is unreachable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    /// The node's labels.
    pub labels: BTreeMap<String, String>,
    /// The node's allocatable memory, in bytes.
    pub allocatable_memory: Option<u64>,
    /// Koordinator's CPU normalization ratio, in thousandths.
    pub cpu_ratio: Option<u64>,
    /// The CPU pools that Koordinator publishes for the node.
    pub topology: Option<Topology>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_of_no_cpu_gets_the_fewest_shares_whatever_the_limit() {
        let cpu = |amount: &str| Amounts::new(&[("cpu".into(), amount.into())].into());
        let app =
            Declared { name: "app".into(), is_init: false, requests: cpu("0"), limits: cpu("1") };
        let asked = PodSpec { containers: vec![app], ..PodSpec::default() }.as_kubelet_asks("app");
        assert_eq!(asked.unwrap()[&File::CpuWeight.into()], Value::Shares(2));
    }
}
