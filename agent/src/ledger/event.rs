//! The events into which the hook proxy, NRI and CRI sources all translate what the runtime says.

use std::{collections::BTreeMap, time::Duration};

use cgwarden_model::{
    identity::{ContainerId, PodPath, PodUid},
    policy::{Annotations, PodSpec},
    setting::Resources,
};

use crate::clock::Time;

/// The source that a [`RuntimeEvent`] came through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Proxy,
    Nri,
    /// The answer to a CRI query that started at this time.
    Cri {
        asked_at: Time,
    },
}

/// A step in the life of a pod or container.
#[derive(Clone, Debug)]
pub enum RuntimeEvent {
    PodStarting {
        pod: PodInfo,
        resources: Resources,
        overhead: Resources,
    },
    /// The runtime has tried to stop one of the pod's sandboxes.
    PodStopped(PodUid),
    /// Kubelet is resizing the pod's own cgroup.
    PodResizing(PodUid),
    /// A container is about to be created. The proxy gives its attempt, and NRI gives its id.
    Creating {
        pod: PodInfo,
        name: String,
        attempt: u32,
        id: Option<ContainerId>,
        resources: Option<Resources>,
    },
    Container(Stage, ContainerInfo),
}

/// A step in the life of a container that has an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// The cgroup has the runtime's values, and the container's first instruction has not run.
    Configured,
    /// The runtime has tried to start the container.
    Started,
    /// The container was listed as running, and may have been running for long.
    Found,
    Updating,
    Updated,
    /// The runtime has tried to stop the container.
    Stopped,
}

/// What one message says of a pod. After a restart of the proxy much of it is missing.
#[derive(Clone, Debug)]
pub struct PodInfo {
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
pub struct ContainerInfo {
    pub id: ContainerId,
    /// The pod is only needed for a container that is not known yet.
    pub pod: Option<PodInfo>,
    pub name: String,
    pub attempt: u32,
    /// In an update this is the request. Otherwise it is what the runtime has stored, which
    /// includes the agent's own edits.
    pub resources: Option<Resources>,
    /// The request that the container was created from, if the runtime has kept that.
    pub created: Option<Resources>,
    /// The name that crun has been asked to give the child cgroup in which it runs the container.
    pub subgroup: Option<String>,
}

impl ContainerInfo {
    /// Describes a container of which only the id is known.
    pub fn new(id: ContainerId) -> Self {
        let name = String::new();
        Self { id, pod: None, name, attempt: 0, resources: None, created: None, subgroup: None }
    }
}

/// What the Kubernetes API says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodObject {
    /// The uid that the runtime knows, which for a static pod is not the object's.
    pub uid: PodUid,
    /// The object's own uid.
    pub object_uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub spec: PodSpec,
    /// Whether kubelet has admitted a resize and has not finished it.
    pub is_resizing: bool,
    /// The running containers that have a readiness or a startup probe, and are ready.
    pub ready: Vec<ReadyContainer>,
    /// The names under `initContainers`, with those of the sidecars.
    pub init_containers: Vec<String>,
}

/// A container that has passed its probes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadyContainer {
    pub id: ContainerId,
    /// The time from its start until the pod's containers were last all ready, if they are.
    pub took: Option<Duration>,
}

#[cfg(test)]
impl PodInfo {
    /// Returns the pod `shop/web`, whose uid is `u`.
    pub fn example() -> Self {
        Self {
            uid: PodUid::new("u").unwrap(),
            namespace: "shop".into(),
            name: "web".into(),
            labels: BTreeMap::new(),
            annotations: Annotations::default(),
            path: None,
            runtime_handler: None,
        }
    }
}
