//! Whether a setting has its desired value, and if not, why.

use std::fmt;

/// The enforcement state of a setting. A later variant needs more attention than an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// The file has the desired value.
    Enforced,
    /// The setting has not been reconciled yet.
    #[default]
    Pending,
    /// The desired value is only reported, and never written.
    Audit,
    /// The file is left as it is until an operator resumes enforcement.
    Paused,
    /// A change is waiting for its transition rules.
    Gated,
    /// Something else keeps the value from having an effect.
    Ineffective,
    /// This kernel or cgroup has no such file.
    Unsupported,
    /// The value depends on a limit, device, directory or app that is not known.
    Unresolved,
    /// The value is not safe to write now.
    Deferred,
    /// Another process keeps overwriting the value.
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

    /// Returns the name that commands, events and metrics use.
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

    /// Attaches a reason to the state.
    pub fn because(self, reason: impl Into<String>) -> Status {
        Status { state: self, reason: Some(reason.into()) }
    }
}

/// A state with its reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The enforcement state.
    pub state: State,
    /// Why the setting is in that state, as a phrase for people.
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
