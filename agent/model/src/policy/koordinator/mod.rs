//! The claims that Koordinator's labels and annotations make, in place of koordlet's hooks.

mod batch;
mod intent;
mod qos;
mod topology;

use std::collections::BTreeMap;

pub use self::{
    intent::Intent,
    topology::{Pool, Topology},
};
use super::{Amounts, NodeInfo, Rule, Subject};
use crate::{
    identity::Qos,
    setting::{
        Bandwidth, DEFAULT_PERIOD, File, IdSet, Key, Limit, MIN_QUOTA, Node, Settings, Value,
    },
};

/// Koordinator's view of one pod.
pub struct Koordinator<'a> {
    pub subject: &'a Subject<'a>,
    pub node: &'a NodeInfo,
    /// Whether memory is bound to the NUMA nodes that the scheduler chose.
    pub binds_memory: bool,
}

/// A container that is in a pod, or about to be.
pub struct Member<'a> {
    pub name: &'a str,
    pub runtime: &'a Settings,
}

impl Koordinator<'_> {
    pub fn container_rules(&self, name: &str, runtime: &Settings) -> BTreeMap<Key, Rule> {
        let mut settings = self.batch_container(name, runtime);
        let is_limited = quota_of(runtime) != Limit::Max;
        if self.is_pinned() {
            settings.remove(&File::CpuMax.into());
            settings.extend(is_limited.then(|| (File::CpuMax.into(), bandwidth(Limit::Max))));
        }
        let mut rules: BTreeMap<_, _> =
            settings.into_iter().map(|(key, value)| (key, Rule::Fixed(value))).collect();
        let is_plain =
            !self.is_pinned() && !matches!(self.class(), "LSE" | "LSR" | "BE" | "SYSTEM");
        let given = runtime.get(&File::CpuMax.into()).and_then(Value::bandwidth);
        if let Some(given) = given.filter(|given| is_plain && self.normalized(*given) != *given) {
            rules.insert(
                File::CpuMax.into(),
                Rule::Derived(Value::Bandwidth(self.normalized(given))),
            );
        }
        let sets = [(File::Cpus, self.cpus()), (File::Mems, self.mems())];
        let sets = sets.into_iter().filter(|(_, ids)| !ids.is_empty());
        let others = sets
            .map(|(file, ids)| (file, Rule::Ids { ids, r#override: true }))
            .chain(self.container_burst(runtime))
            .chain(self.container_memory(name));
        rules.extend(others.map(|(file, rule)| (file.into(), rule)));
        rules
    }

    pub fn pod_rules(&self, members: &[Member<'_>], node: &Node) -> BTreeMap<Key, Rule> {
        let mut settings = self.batch_pod(members, node.is_v1(File::CpuWeight));
        settings.extend(self.is_pinned().then(|| (File::CpuMax.into(), bandwidth(Limit::Max))));
        let others = self.pod_burst(members).into_iter().chain(self.pod_memory(members));
        let fixed = settings.into_iter().map(|(key, value)| (key, Rule::Fixed(value)));
        fixed.chain(others.map(|(file, rule)| (file.into(), rule))).collect()
    }

    pub fn oom_score_adj(&self) -> Option<i64> {
        self.intent().oom_score_adj(self.subject.level.container_name()?)
    }

    fn intent(&self) -> &Intent {
        &self.subject.annotations.koordinator
    }

    fn class(&self) -> &str {
        self.subject.labels.get("koordinator.sh/qosClass").map_or("", String::as_str)
    }

    /// A pod with CPUs of its own gains nothing from a quota, and is only throttled by one.
    fn is_pinned(&self) -> bool {
        !self.intent().placement.cpuset.is_empty()
    }

    /// A faster node gives less time for the same limit.
    fn normalized(&self, bandwidth: Bandwidth) -> Bandwidth {
        match (bandwidth.quota, self.node.cpu_ratio) {
            (Some(Limit::At(quota)), Some(ratio @ 1001..)) => {
                let quota = quota.saturating_mul(1000).div_ceil(ratio).max(MIN_QUOTA);
                Bandwidth { quota: Some(Limit::At(quota)), ..bandwidth }
            }
            _ => bandwidth,
        }
    }

    /// Empty for no claim.
    fn cpus(&self) -> IdSet {
        let placement = &self.intent().placement;
        let Some(topology) = self.node.topology.as_ref().filter(|_| !self.is_pinned()) else {
            return placement.cpuset.clone();
        };
        let with_cpus = placement.numa_node_resources.iter().filter(|share| {
            let amounts = Amounts::new(&share.resources);
            amounts.cpu.or(amounts.batch_cpu).is_some()
        });
        let nodes: Vec<_> = with_cpus.map(|share| share.node).collect();
        let union = |pools: &[Pool]| {
            let pools = pools.iter().filter(|pool| nodes.is_empty() || nodes.contains(&pool.node));
            pools.fold(IdSet::default(), |all, pool| all.union(&pool.cpuset))
        };
        match self.class() {
            "BE" if !nodes.is_empty() => union(&topology.best_effort),
            _ if !nodes.is_empty() => union(&topology.shared),
            "SYSTEM" if !topology.system.is_empty() => topology.system.clone(),
            "LS" => union(&topology.shared),
            _ if topology.is_static || self.subject.qos == Some(Qos::BestEffort) => {
                IdSet::default()
            }
            _ => union(&topology.shared),
        }
    }

    fn mems(&self) -> IdSet {
        let shares = self.intent().placement.numa_node_resources.iter();
        shares.filter(|_| self.binds_memory).map(|share| share.node.into()).collect()
    }
}

/// The runtime's quota, for the usual period.
fn quota_of(runtime: &Settings) -> Limit {
    let given = runtime.get(&File::CpuMax.into()).and_then(Value::bandwidth);
    given.unwrap_or_default().quota_per(DEFAULT_PERIOD)
}

fn bandwidth(quota: Limit) -> Value {
    Value::Bandwidth(Bandwidth::new(quota, DEFAULT_PERIOD))
}
