//! Combines Koordinator's features into the rules for a container or a pod.

use std::collections::BTreeMap;

use super::{
    Koordinator, Member, Pool,
    view::{bandwidth, quota_of},
};
use crate::{
    identity::{Level, Qos},
    policy::{Amounts, Rule},
    setting::{File, IdSet, Key, Limit, Node, Settings, Value},
};

impl Koordinator<'_> {
    /// Returns the rules for the named container, given the runtime's claims on it.
    pub fn container_rules(
        &self,
        name: &str,
        runtime: &Settings,
        node: &Node,
    ) -> BTreeMap<Key, Rule> {
        let mut settings = self.batch_container(name, runtime);
        let is_limited = quota_of(runtime) != Limit::Max;
        if self.is_pinned_on(node) {
            settings.remove(&File::CpuMax.into());
            if is_limited {
                settings.insert(File::CpuMax.into(), bandwidth(Limit::Max));
            }
        }
        let mut rules: BTreeMap<_, _> =
            settings.into_iter().map(|(key, value)| (key, Rule::Fixed(value))).collect();
        let is_normalized =
            !self.is_pinned() && !matches!(self.class(), "LSE" | "LSR" | "BE" | "SYSTEM");
        let given = runtime.get(&File::CpuMax.into()).and_then(Value::bandwidth);
        if let Some(given) =
            given.filter(|given| is_normalized && self.normalized(*given) != *given)
        {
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

    /// Returns the rules for the pod's own cgroup, given its containers. Its burst and its
    /// protection are not among them, because the agent derives those from the containers'.
    pub fn pod_rules(&self, members: &[Member<'_>], node: &Node) -> BTreeMap<Key, Rule> {
        let mut settings = self.batch_pod(members, node.is_v1(File::CpuWeight));
        if self.is_pinned_on(node) {
            settings.insert(File::CpuMax.into(), bandwidth(Limit::Max));
        }
        settings.into_iter().map(|(key, value)| (key, Rule::Fixed(value))).collect()
    }

    /// Returns the `oom_score_adj` that the annotations give the subject, if it is a container.
    pub fn oom_score_adj(&self) -> Option<i64> {
        match self.subject.level {
            Level::Pod => None,
            Level::Container(name) => self.intent().oom_score_adj(name),
        }
    }

    /// Whether the pod has CPUs of its own that exist on this node. Only those replace its quota.
    fn is_pinned_on(&self, node: &Node) -> bool {
        self.is_pinned() && self.cpus().is_subset(&node.cpus)
    }

    /// Returns the CPUs that the pod may use. An empty set means that there is no claim.
    fn cpus(&self) -> IdSet {
        let placement = &self.intent().placement;
        let topology = match &self.node.topology {
            Some(topology) if !self.is_pinned() => topology,
            _ => return placement.cpuset.clone(),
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
        if !self.binds_memory {
            return IdSet::default();
        }
        let shares = self.intent().placement.numa_node_resources.iter();
        shares.map(|share| share.node.into()).collect()
    }
}
