//! The distinction between the cgroup of a pod and that of a container.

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
