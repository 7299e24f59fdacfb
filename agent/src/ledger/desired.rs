//! The outcome of all claims on a setting. The `claims` module computes it.

use cgwarden_model::{
    policy::Manager,
    setting::{BySetting, State, Status, Value},
};

pub type DesiredSettings = BySetting<Desired>;

/// The outcome of all claims on one setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Desired {
    /// The highest claim that can be put in force.
    pub winner: Option<Winner>,
    /// The highest claim above the winner that cannot be met, or that is only audited.
    pub unmet: Option<Box<Unmet>>,
    /// Every manager's value, the highest first. A claim that is audited or cannot be met has none.
    pub stack: Vec<(Manager, Option<Value>)>,
    /// The values of the audited claims in `stack`, where they could be met.
    pub audited: Box<[(Manager, Value)]>,
    /// A policy with the winner's priority and another value, which only loses by its name.
    pub rival: Option<Manager>,
}

/// The claim whose value is to be in force.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Winner {
    pub manager: Manager,
    pub value: Value,
    /// Whether the value is written without asking the guard.
    pub force: bool,
    /// How the value falls short of what the manager asked for.
    pub note: Option<String>,
}

/// A claim that is not put in force, and the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unmet {
    pub manager: Manager,
    pub value: Option<Value>,
    pub status: Status,
}

impl Desired {
    /// Returns the value that would be in force if the audited claims were enforced.
    pub fn value_if_enforced(&self) -> Option<&Value> {
        let audited = self.unmet.as_ref().filter(|unmet| unmet.status.state == State::Audit);
        audited.and_then(|unmet| unmet.value.as_ref()).or(self.value())
    }

    /// Returns the value that is to be in force.
    pub fn value(&self) -> Option<&Value> {
        self.winner.as_ref().map(|winner| &winner.value)
    }

    /// Returns the value that the runtime claims, whether or not it wins.
    pub fn runtime_value(&self) -> Option<&Value> {
        self.stack.iter().find(|(manager, _)| *manager == Manager::Runtime)?.1.as_ref()
    }
}
