//! The engine's answer to an event from the runtime.

use cgwarden_model::{
    identity::{ContainerId, PodUid},
    policy::Inject,
    setting::Resources,
};
use tokio::sync::oneshot;

use super::snapshot::Snapshot;

/// The edits to make to a request.
#[derive(Debug, Default)]
pub struct HookReply {
    /// The edited resources, or `None` if the request stays as it is.
    pub resources: Option<Resources>,
    pub inject: Inject,
    /// Each of these ends once a cgroup is in the state that the runtime should find it in.
    pub reconciles: Vec<oneshot::Receiver<()>>,
    /// How to take back the edits of `resources`, if they cannot be stored in time.
    pub withdrawal: Option<Box<Withdrawal>>,
}

/// What it takes to make a reply again, without its edits.
#[derive(Debug)]
pub struct Withdrawal {
    pub(super) edited: Edited,
    pub(super) snapshot: Snapshot,
}

#[derive(Debug)]
pub(super) enum Edited {
    /// The creation of the container with this name.
    Creation(PodUid, String),
    Update(ContainerId),
}

/// Why the engine did not accept an event.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error("the container is not known, and the request names no pod")]
    NoPod,
    /// A policy with `failurePolicy: Fail` cannot be met. Only this error fails the runtime's call.
    #[error("{0}")]
    PolicyUnmet(String),
    #[error("{0} {1} are tracked already, which is the limit; --max-containers raises it")]
    Full(usize, &'static str),
}
