//! The one vocabulary into which every source translates what the runtime says.

use std::collections::BTreeMap;

use crate::{
    identity::{ContainerId, PodPath, PodUid},
    setting::Resources,
};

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
    /// A container is about to be made. It has no id yet.
    Creating {
        pod: PodFact,
        name: String,
        attempt: u32,
        resources: Option<Resources>,
    },
    Container(Stage, ContainerFact),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// There was an attempt to start it.
    Started,
    Updating,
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
    pub resources: Option<Resources>,
}
