//! The kinds of cgroup that the agent manages.

use cgwarden_model::{
    identity::{Level, ManagedId, Name},
    policy::Subject,
};

use super::{cgroup::CgroupState, container::Container, pod::Pod};

/// A pod or a container, borrowed from the ledger.
///
/// Match it without a wildcard, so that the compiler shows each place that a new kind of cgroup
/// has to be handled in.
#[derive(Clone, Copy, Debug)]
pub enum Managed<'a> {
    Pod(&'a Pod),
    Container(&'a Pod, &'a Container),
}

impl<'a> Managed<'a> {
    pub fn id(self) -> ManagedId {
        match self {
            Self::Pod(pod) => ManagedId::Pod(pod.uid.clone()),
            Self::Container(_, container) => ManagedId::Container(container.id.clone()),
        }
    }

    /// Returns the pod that the cgroup belongs to.
    pub fn pod(self) -> &'a Pod {
        match self {
            Self::Pod(pod) | Self::Container(pod, _) => pod,
        }
    }

    pub fn cgroup(self) -> &'a CgroupState {
        match self {
            Self::Pod(pod) => &pod.cgroup,
            Self::Container(_, container) => &container.cgroup,
        }
    }

    pub fn level(self) -> Level<&'a str> {
        match self {
            Self::Pod(_) => Level::Pod,
            Self::Container(_, container) => Level::Container(&container.name),
        }
    }

    /// Returns the managed cgroup directly above this one.
    pub fn parent(self) -> Option<ManagedId> {
        match self {
            Self::Pod(_) => None,
            Self::Container(pod, _) => Some(ManagedId::Pod(pod.uid.clone())),
        }
    }

    /// Returns the managed cgroups directly below this one.
    pub fn children(self) -> Vec<ManagedId> {
        match self {
            Self::Pod(pod) => pod.containers.iter().cloned().map(ManagedId::Container).collect(),
            Self::Container(..) => Vec::new(),
        }
    }

    /// Returns the name by which reports refer to it.
    pub fn name(self) -> Name {
        let pod = self.pod();
        let name = Name {
            namespace: Some(pod.namespace.clone()),
            pod: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..Name::default()
        };
        match self {
            Self::Pod(_) => name,
            Self::Container(_, Container { name: container, id, .. }) => {
                Name { container: Some(container.clone()), id: Some(id.clone()), ..name }
            }
        }
    }

    /// Describes it to selectors, with the versions of gated policies that are approved for it.
    pub fn subject(self) -> Subject<'a> {
        Subject {
            approved: Some(&self.cgroup().approvals.versions),
            ..self.pod().subject(self.level())
        }
    }
}
