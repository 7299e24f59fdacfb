//! The pod or container that a command names.

use super::without_scheme;
use crate::setting::Invalid;

/// The pod or container that a command applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `namespace/pod` or `namespace/pod/container`.
    Named {
        /// The pod's namespace.
        namespace: String,
        /// The pod's name.
        pod: String,
        /// The container's name, or `None` for the pod.
        container: Option<String>,
    },
    /// The start of a container id.
    IdPrefix(String),
}

impl Target {
    /// Parses a target as it is typed. A container id may have a scheme such as `containerd://`.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let bare = without_scheme(text);
        let named = |namespace: &str, pod: &str, container: Option<&str>| Self::Named {
            namespace: namespace.into(),
            pod: pod.into(),
            container: container.map(Into::into),
        };
        match bare.split('/').collect::<Vec<_>>()[..] {
            ref parts if parts.contains(&"") => None,
            [prefix] => Some(Self::IdPrefix(prefix.into())),
            [namespace, pod] => Some(named(namespace, pod, None)),
            [namespace, pod, container] => Some(named(namespace, pod, Some(container))),
            _ => None,
        }
        .ok_or_else(|| {
            Invalid::new(
                text,
                "namespace/pod, namespace/pod/container or the start of a container id",
            )
        })
    }
}
