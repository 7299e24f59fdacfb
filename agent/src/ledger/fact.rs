//! The one vocabulary into which every source translates what the runtime says.

use std::collections::BTreeMap;

use cgwarden_model::{
    identity::{ContainerId, PodPath, PodUid},
    policy::{Annotations, PodSpec},
    setting::Resources,
};

use super::Time;

/// Who tells a fact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Proxy,
    Nri,
    /// The answer to a question that was put at this time.
    Cri {
        asked: Time,
    },
}

/// A step in the life of a pod or container.
#[derive(Clone, Debug)]
pub enum Fact {
    PodStarting {
        pod: PodFact,
        resources: Resources,
        overhead: Resources,
    },
    /// There was an attempt to stop one of the pod's sandboxes.
    PodStopped(PodUid),
    /// Kubelet is resizing the pod's own cgroup.
    PodResizing(PodUid),
    /// A container is about to be made. The proxy knows its attempt, and NRI its id.
    Creating {
        pod: PodFact,
        name: String,
        attempt: u32,
        id: Option<ContainerId>,
        resources: Option<Resources>,
    },
    Container(Stage, ContainerFact),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// Its cgroup has the runtime's values, and its first instruction has not run.
    Made,
    /// There was an attempt to start it.
    Started,
    /// It is running, and may have been for long.
    Found,
    Updating,
    Updated,
    /// There was an attempt to stop it.
    Stopped,
}

/// What one message says of a pod. After a restart of the proxy much of it is missing.
#[derive(Clone, Debug)]
pub struct PodFact {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub path: Option<PodPath>,
    pub runtime_handler: Option<String>,
}

/// What one message says of a container.
#[derive(Clone, Debug)]
pub struct ContainerFact {
    pub id: ContainerId,
    /// Not needed for a container that is already known.
    pub pod: Option<PodFact>,
    pub name: String,
    pub attempt: u32,
    /// In an update, the request. Else what the runtime has stored, our own edits included.
    pub resources: Option<Resources>,
    /// The request that it was created from, if the runtime has kept that.
    pub created: Option<Resources>,
}

/// What the Kubernetes API says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodObject {
    /// The uid that the runtime knows, which for a static pod is not the object's.
    pub uid: PodUid,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub spec: PodSpec,
}
