//! The names of pods, containers, their cgroup directories and processes. No I/O.

mod path;

use std::{borrow::Borrow, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

pub use self::path::{PodPath, Qos};
use crate::setting::Invalid;

/// Declares an id that is safe to use as part of a directory's name.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(text: &str) -> Result<Self, Invalid> {
                let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
                if plain && (1..=128).contains(&text.len()) {
                    Ok(Self(text.into()))
                } else {
                    Err(Invalid::new(text, concat!($what, ": 1 to 128 letters, digits, - and _")))
                }
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id!(
    /// A pod's uid. For a static pod, kubelet's hash of its manifest.
    PodUid,
    "a pod uid"
);
id!(
    /// A container's id, without the runtime's scheme.
    ContainerId,
    "a container id"
);

/// Says which cgroup of a pod is meant: the pod's own, or that of the container with this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level<Name = String> {
    /// The pod's own cgroup.
    Pod,
    /// The cgroup of the container that has this name, across its restarts.
    Container(Name),
}

impl<Name> Level<Name> {
    /// Returns the container's name as reports show it. A report on the pod itself has none.
    pub fn container_name(self) -> Option<Name> {
        match self {
            Self::Pod => None,
            Self::Container(name) => Some(name),
        }
    }
}

impl Level {
    /// Borrows the container's name.
    pub fn as_deref(&self) -> Level<&str> {
        match self {
            Self::Pod => Level::Pod,
            Self::Container(name) => Level::Container(name),
        }
    }
}

impl Level<&str> {
    /// Copies the container's name.
    pub fn into_owned(self) -> Level {
        match self {
            Self::Pod => Level::Pod,
            Self::Container(name) => Level::Container(name.to_owned()),
        }
    }
}

/// The id of a pod or container whose cgroup the agent manages.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ManagedId {
    Pod(PodUid),
    Container(ContainerId),
}

/// How a pod or container is named in reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Name {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<PodUid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<ContainerId>,
}

/// What a command is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Named { namespace: String, pod: String, container: Option<String> },
    IdPrefix(String),
}

impl Target {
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

/// A container id without the `containerd://` that the Kubernetes API puts before it.
pub fn without_scheme(id: &str) -> &str {
    id.split_once("://").map_or(id, |(_, bare)| bare)
}

/// A process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Any process can choose its own: use it for reports only.
    pub comm: String,
}

impl Process {
    /// The first few of an OOM kill's `count` victims, of which only these are known.
    pub fn list(known: &[Self], count: u64) -> String {
        let named: Vec<_> = known
            .iter()
            .take(5)
            .map(|process| format!("{} (pid {})", process.comm, process.pid))
            .collect();
        match count.saturating_sub(named.len() as u64) {
            0 => named.join(", "),
            rest if named.is_empty() => format!("{rest} unnamed"),
            rest => format!("{} and {rest} more", named.join(", ")),
        }
    }
}

/// The process that wrote to a cgroup file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Writer {
    pub pid: u32,
    pub comm: String,
    pub uid: u32,
    /// The name of its parent.
    pub parent: String,
    pub parent_pid: u32,
    /// The cgroup that it runs in.
    pub cgroup: String,
}
