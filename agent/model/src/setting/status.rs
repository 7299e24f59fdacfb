//! Whether a wanted setting is in force, and if not, why.

use std::fmt;

/// Later states need more attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Enforced,
    /// Not verified yet.
    #[default]
    Pending,
    /// Only reported, never written.
    Audit,
    /// Left as it is until an operator resumes.
    Paused,
    /// A change that waits for its transition rules.
    Gated,
    /// Written, but something else keeps it from working.
    Ineffective,
    /// This kernel or cgroup has no such file.
    Unsupported,
    /// Something that the value depends on is not known: a limit, a device, a directory or an app.
    Unresolved,
    /// Not safe to write now.
    Deferred,
    /// Someone keeps overwriting it.
    Contested,
    /// The kernel or a rule rejects the value.
    Refused,
}

impl State {
    /// Every state but `Enforced`.
    pub const UNENFORCED: &[Self] = &[
        Self::Pending,
        Self::Audit,
        Self::Paused,
        Self::Gated,
        Self::Ineffective,
        Self::Unsupported,
        Self::Unresolved,
        Self::Deferred,
        Self::Contested,
        Self::Refused,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::Pending => "pending",
            Self::Audit => "audit",
            Self::Paused => "paused",
            Self::Gated => "gated",
            Self::Ineffective => "ineffective",
            Self::Unsupported => "unsupported",
            Self::Unresolved => "unresolved",
            Self::Deferred => "deferred",
            Self::Contested => "contested",
            Self::Refused => "refused",
        }
    }

    pub fn because(self, reason: impl Into<String>) -> Status {
        Status { state: self, reason: Some(reason.into()) }
    }
}

/// A state with its reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub state: State,
    pub reason: Option<String>,
}

impl From<State> for Status {
    fn from(state: State) -> Self {
        Self { state, reason: None }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.state.name())?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}
