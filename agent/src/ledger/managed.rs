//! The kinds of cgroup that the agent manages.

use cgwarden_model::{
    identity::{Level, ManagedId, Name, TierPath},
    policy::Subject,
};

use super::{cgroup::CgroupState, container::Container, pod::Pod, tier::Tier};

/// A tier, a pod or a container, borrowed from the ledger.
///
/// Match it without a wildcard, so that the compiler shows each place that a new kind of cgroup
/// has to be handled in.
#[derive(Clone, Copy, Debug)]
pub enum Managed<'a> {
    Tier(&'a Tier),
    Pod(&'a Pod),
    Container(&'a Pod, &'a Container),
}

/// A pod's own cgroup, or that of one of its containers. Only these have selectors and operators.
#[derive(Clone, Copy, Debug)]
pub struct InPod<'a> {
    pub pod: &'a Pod,
    pub container: Option<&'a Container>,
}

impl<'a> Managed<'a> {
    pub fn id(self) -> ManagedId {
        match self {
            Self::Tier(tier) => ManagedId::Tier(tier.path.clone()),
            Self::Pod(pod) => ManagedId::Pod(pod.uid.clone()),
            Self::Container(_, container) => ManagedId::Container(container.id.clone()),
        }
    }

    /// Returns `None` for a tier.
    pub fn in_pod(self) -> Option<InPod<'a>> {
        match self {
            Self::Tier(_) => None,
            Self::Pod(pod) => Some(InPod { pod, container: None }),
            Self::Container(pod, container) => Some(InPod { pod, container: Some(container) }),
        }
    }

    /// Returns the pod that the cgroup belongs to.
    pub fn pod(self) -> Option<&'a Pod> {
        Some(self.in_pod()?.pod)
    }

    pub fn cgroup(self) -> &'a CgroupState {
        match self {
            Self::Tier(tier) => &tier.cgroup,
            Self::Pod(pod) => &pod.cgroup,
            Self::Container(_, container) => &container.cgroup,
        }
    }

    /// Returns the id of the cgroup directly above this one. The ledger need not have a tier.
    pub fn parent(self) -> Option<ManagedId> {
        match self {
            Self::Tier(tier) => tier.path.parent().map(ManagedId::Tier),
            Self::Pod(pod) => TierPath::of(pod.path.as_ref()?).map(ManagedId::Tier),
            Self::Container(pod, _) => Some(ManagedId::Pod(pod.uid.clone())),
        }
    }

    /// Returns a pod's containers, and nothing for another kind of cgroup.
    pub fn containers(self) -> Vec<ManagedId> {
        match self {
            Self::Pod(pod) => pod.containers.iter().cloned().map(ManagedId::Container).collect(),
            Self::Tier(_) | Self::Container(..) => Vec::new(),
        }
    }

    /// Returns the name by which reports refer to it.
    pub fn name(self) -> Name {
        let of_pod = |pod: &Pod| Name {
            namespace: Some(pod.namespace.clone()),
            pod: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..Name::default()
        };
        match self {
            Self::Tier(tier) => Name { tier: Some(tier.path.to_string()), ..Name::default() },
            Self::Pod(pod) => of_pod(pod),
            Self::Container(pod, Container { name, id, .. }) => {
                Name { container: Some(name.clone()), id: Some(id.clone()), ..of_pod(pod) }
            }
        }
    }
}

impl<'a> InPod<'a> {
    pub fn managed(self) -> Managed<'a> {
        match self.container {
            Some(container) => Managed::Container(self.pod, container),
            None => Managed::Pod(self.pod),
        }
    }

    pub fn cgroup(self) -> &'a CgroupState {
        self.managed().cgroup()
    }

    pub fn level(self) -> Level<&'a str> {
        self.container.map_or(Level::Pod, |container| Level::Container(&container.name))
    }

    /// Describes it to selectors, with the versions of gated policies that are approved for it.
    pub fn subject(self) -> Subject<'a> {
        Subject {
            approved: Some(&self.cgroup().approvals.versions),
            ..self.pod.subject(self.level())
        }
    }
}
