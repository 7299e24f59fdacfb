//! The outcome of all claims on a setting. The `claims` module computes it.

use cgwarden_model::{
    policy::{Manager, OnStall},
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
    /// Whether the pod's value follows this one.
    pub with_pod: bool,
    /// For `memory.high`, what happens if the value stalls the workload.
    pub on_stall: OnStall,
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

impl Winner {
    /// Returns a winner that asks the guard, and has the defaults of a policy.
    pub fn new(manager: Manager, value: Value) -> Self {
        Self { manager, value, force: false, with_pod: false, on_stall: OnStall::Lift, note: None }
    }
}

impl Desired {
    /// Whether the winning claim is this manager's.
    pub fn is_won_by(&self, manager: &Manager) -> bool {
        self.winner.as_ref().is_some_and(|winner| winner.manager == *manager)
    }

    /// Whether a derived claim wins, or would if it were enforced and could be met.
    pub fn is_derived(&self) -> bool {
        self.is_won_by(&Manager::Derived)
            || self.unmet.as_ref().is_some_and(|unmet| unmet.manager == Manager::Derived)
    }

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
