//! What can be decided about a setting.

use cgwarden_model::{
    identity::TierPath,
    setting::{Key, Status, Value},
};

use super::target::Target;
use crate::{
    clock::Time,
    ledger::{Managed, RuntimeValues},
};

/// What is to happen to one setting.
#[derive(Clone, Debug)]
pub struct Decision {
    pub target: Target,
    /// The value in the file. With crun's child it is the first value that differs from the target.
    pub found: Option<Value>,
    pub mismatch: Mismatch,
    pub action: Action,
    /// The weight to write back after the cgroup has left idle, if no claim is on the weight.
    pub weight_after_idle: Option<Value>,
}

/// Why a file does not have its target value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The target is new.
    Change,
    /// The runtime overwrote the value in a window, or the kernel did as a side effect. This is not drift.
    Reapply,
    /// Another process overwrote a value that was in force.
    Drift,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The file already has its target value.
    Keep,
    Write,
    /// Accept these values as a resize that no hook reported.
    Adopt(Vec<(Key, Value)>),
    /// Ask CRI whether the value is a resize that no hook reported.
    AskCri,
    /// Decide again at that time.
    Wait(Time),
    /// Write nothing until something changes.
    Skip(Status),
    /// Write nothing now, and try again with back-off.
    Retry(Status),
}

/// How a resize that no hook reported can reach a cgroup.
#[derive(Clone, Copy)]
pub enum Resizer<'a> {
    /// Kubelet and the administrator write a tier, and none of their writes is drift.
    Tier(&'a TierPath),
    /// Kubelet writes a pod's cgroup itself.
    Kubelet,
    /// The runtime writes a container's cgroup, and these are the values that it is known to have.
    Runtime(&'a RuntimeValues),
    /// A dry run takes no value for a resize.
    Nobody,
}

impl<'a> From<Managed<'a>> for Resizer<'a> {
    fn from(managed: Managed<'a>) -> Self {
        match managed {
            Managed::Tier(tier) => Self::Tier(&tier.path),
            Managed::Pod(_) => Self::Kubelet,
            Managed::Container(_, container) => Self::Runtime(&container.runtime),
        }
    }
}
