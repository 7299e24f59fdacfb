//! The facts about a pod or container that selectors and rules depend on.

use std::collections::BTreeMap;

use super::{Annotations, Declared, PodSpec, Version};
use crate::{
    identity::{Level, Qos},
    setting::{State, Status},
};

/// The pod or container that policies are matched against.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    /// The pod's uid.
    pub uid: &'a str,
    /// The pod's namespace.
    pub namespace: &'a str,
    /// The pod's labels.
    pub labels: &'a BTreeMap<String, String>,
    /// The pod's relevant annotations.
    pub annotations: &'a Annotations,
    /// The pod's spec. It is `None` until the Kubernetes API has reported the pod.
    pub spec: Option<&'a PodSpec>,
    /// The pod's QoS class, if it is known.
    pub qos: Option<Qos>,
    /// The pod's runtime handler, which is empty for the default one. It is `None` if the agent did
    /// not see the sandbox being created.
    pub runtime_handler: Option<&'a str>,
    /// Whether the subject is the pod itself or one of its containers.
    pub level: Level<&'a str>,
    /// For a running cgroup, the approved versions of gated policies. They apply in place of the
    /// latest versions.
    pub approved: Option<&'a [Version]>,
}

impl<'a> Subject<'a> {
    /// Returns a container's entry in the Pod spec, or the reason why it is not known.
    pub fn declared(&self, container: &str) -> Result<&'a Declared, Status> {
        self.spec.and_then(|spec| spec.container(container)).ok_or_else(|| {
            State::Unresolved.because("the pod's request is only known from the Kubernetes API")
        })
    }
}
