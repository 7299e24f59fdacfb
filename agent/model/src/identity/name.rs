//! The name of a pod or container in events and logs.

use serde::Serialize;

use super::{ContainerId, PodUid};

/// Identifies a pod, a container or a tier in a report. Every field is `None` in a report on the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Name {
    /// The pod's namespace.
    pub namespace: Option<String>,
    /// The pod's name.
    pub pod: Option<String>,
    /// The container's name. It is `None` in a report on the pod itself.
    pub container: Option<String>,
    /// The pod's uid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<PodUid>,
    /// The container's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<ContainerId>,
    /// The directory of the QoS tier, in a report on a tier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
}
