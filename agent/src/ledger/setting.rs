//! What the agent remembers of one setting of one cgroup.

use std::sync::Arc;

use cgwarden_model::{
    identity::Writer,
    setting::{State, Status, Value},
};

use super::persisted::Persisted;
use crate::clock::Time;

/// What the agent remembers of one setting between two reconciles.
#[derive(Debug, Default)]
pub struct SettingState {
    /// The only part that survives a restart.
    pub known: Persisted<KnownValues>,
    /// The state that users see.
    pub status: Status,
    /// The last state that an event reported.
    pub reported: Option<State>,
    /// The value that the last reconcile found in the kernel, or left there.
    pub found: Option<Value>,
    /// When to reconcile the setting again, even if nothing happens.
    pub deadline: Option<Time>,
    pub retry: Option<Box<Retry>>,
    /// The times of the last repairs, the newest last.
    pub repairs: Vec<Time>,
    /// Whether another writer changes the setting so often that repairs are slowed down.
    pub is_contested: bool,
    /// Why the value has no effect although it is written.
    pub shortfall: Option<String>,
    /// Whether an audited value differs from the file's, and yet would have the same effect.
    pub is_redundant: bool,
    /// The last foreign write that no reconcile has dealt with yet.
    pub foreign_write: Option<Box<ForeignWrite>>,
    pub cri_check: Option<Box<PendingCriCheck>>,
    /// Why the desired value last changed. It is kept until the history has the change.
    pub cause: Option<Arc<str>>,
}

/// The values by which the agent tells drift, a resize and its own writes apart.
///
/// The rare ones are boxed, because a node can have a hundred thousand settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KnownValues {
    /// The desired value that was last seen in force. Only a departure from it is drift.
    pub last_verified: Option<Value>,
    /// The value to go back to when the last claim above the runtime's ends.
    pub baseline: Option<Value>,
    /// A new value that the agent is about to write. If the file has it after a crash, that is
    /// neither a resize nor drift.
    pub write_intent: Option<Box<Value>>,
    /// What a huge page file held before the agent first wrote it. `restore` puts that back,
    /// because the runtime does not write its own huge page limits.
    pub untouched: Option<Box<Value>>,
    /// Another value that the agent saw and left in place, as in a pause. After a restart it is
    /// neither a resize nor new drift.
    pub tolerated: Option<Box<Value>>,
    /// For `cpu.idle`, the weight to write back. The kernel resets it when the cgroup leaves idle.
    pub weight_before_idle: Option<Box<Value>>,
}

impl KnownValues {
    pub(super) const NONE: &'static Self = &Self {
        last_verified: None,
        baseline: None,
        write_intent: None,
        untouched: None,
        tolerated: None,
        weight_before_idle: None,
    };

    /// Whether the agent has changed the file, so that `restore` has something to put back.
    pub fn needs_restoring(&self) -> bool {
        self.baseline.is_some() || self.untouched.is_some()
    }
}

/// A value that may be a resize which no hook reported. The agent has asked CRI about it.
#[derive(Debug)]
pub struct PendingCriCheck {
    pub found: Value,
    pub asked_at: Time,
}

/// A value that could not be written, and when to try again.
#[derive(Debug)]
pub struct Retry {
    pub value: Value,
    pub failures: u32,
    pub at: Time,
}

/// A write to a cgroup file by a process other than the agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignWrite {
    pub time: Time,
    /// The inotify observer cannot name the writer.
    pub writer: Option<Writer>,
    /// What was written, if the observer knows.
    pub text: Option<String>,
}
