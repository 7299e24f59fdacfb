//! What the Kubernetes API says of a pod and of this node, as far as claims depend on it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::koordinator::Topology;
use crate::setting::{
    Bandwidth, DEFAULT_PERIOD, File, Limit, MIN_QUOTA, Quantity, Settings, Value, shares_for,
};

/// Requests or limits. CPUs are in thousandths, and memory is in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amounts {
    pub cpu: Option<u64>,
    pub memory: Option<u64>,
    /// Koordinator's extended resources.
    pub batch_cpu: Option<u64>,
    pub batch_memory: Option<u64>,
}

impl Amounts {
    /// From quantities by resource name. An amount of 0 is the same as none.
    pub fn new(quantities: &BTreeMap<String, String>) -> Self {
        let get = |name: &str, unit: fn(&Quantity) -> u64| {
            Some(unit(&quantities.get(name)?.parse().ok()?)).filter(|amount| *amount > 0)
        };
        Self {
            cpu: get("cpu", Quantity::millis),
            memory: get("memory", Quantity::rounded_up),
            // This one counts thousandths already: "1k" is one CPU.
            batch_cpu: get("kubernetes.io/batch-cpu", Quantity::rounded_up),
            batch_memory: get("kubernetes.io/batch-memory", Quantity::rounded_up),
        }
    }
}

/// A container in a Pod spec.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    pub name: String,
    /// Whether it ends before the next container starts. A sidecar does not.
    pub is_init: bool,
    pub requests: Amounts,
    pub limits: Amounts,
}

/// The resources in a Pod spec.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodSpec {
    /// In the order in which they start.
    pub containers: Vec<Declared>,
    /// The pod-level limits, which a container without its own is given.
    pub limits: Amounts,
    /// Whether kubelet has put off a resize, so that the limits are not those in force.
    pub is_ahead: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<String>,
    /// If it lists our readiness gate, whether that condition is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_gate: Option<bool>,
}

impl PodSpec {
    pub fn container(&self, name: &str) -> Option<&Declared> {
        self.containers.iter().find(|container| container.name == name)
    }

    /// The weight, CPU limit and memory limit that kubelet asks the runtime for.
    pub fn as_kubelet_asks(&self, name: &str) -> Option<Settings> {
        let Declared { requests, limits, .. } = self.container(name).filter(|_| !self.is_ahead)?;
        let cpu = limits.cpu.or(self.limits.cpu);
        // The API server copies a limit into a missing request, so beside a limit none means 0.
        let shares = shares_for(requests.cpu.or(cpu.filter(|_| limits.cpu.is_none())).unwrap_or(0));
        let values = [
            (File::CpuWeight, Some(Value::Shares(shares))),
            (File::CpuMax, cpu.map(|cpu| Value::Bandwidth(bandwidth_for(Limit::new(cpu))))),
            (File::MemoryMax, limits.memory.or(self.limits.memory).map(Value::number)),
        ];
        Some(values.into_iter().filter_map(|(file, value)| Some((file.into(), value?))).collect())
    }
}

/// The bandwidth for thousandths of a CPU.
pub(super) fn bandwidth_for(millis: Limit) -> Bandwidth {
    Bandwidth::new(millis.scale(DEFAULT_PERIOD, 1000).max(Limit::At(MIN_QUOTA)), DEFAULT_PERIOD)
}

/// This node's objects. They are stored, so that they hold while the API server is away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    pub labels: BTreeMap<String, String>,
    pub allocatable_memory: Option<u64>,
    /// Koordinator's CPU normalization ratio, in thousandths.
    pub cpu_ratio: Option<u64>,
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
