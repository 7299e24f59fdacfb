//! One setting that is being decided.

use cgwarden_model::setting::{File, Value};

use super::{
    context::PlanContext,
    decision::{Decision, Resizer},
    observed::Observed,
    target::Target,
};
use crate::ledger::{CgroupState, SettingState};

/// One setting, with everything that its decision depends on.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub cgroup: &'a CgroupState,
    pub resizer: Resizer<'a>,
    pub setting: &'a SettingState,
    pub target: &'a Target,
    pub targets: &'a [Target],
    /// The decisions on the settings that sort before this one.
    pub earlier: &'a [Decision],
    pub observed: &'a Observed,
    pub context: PlanContext<'a>,
}

impl Case<'_> {
    /// Whether the agent wrote this value, and was killed before it could store that it had.
    pub fn is_our_write(&self, found: &Value) -> bool {
        self.is_any_of([self.setting.known.write_intent.as_deref()], found)
    }

    pub fn is_any_of<const N: usize>(&self, values: [Option<&Value>; N], found: &Value) -> bool {
        values
            .into_iter()
            .flatten()
            .any(|value| self.context.is_met(&self.target.key, value, found))
    }

    pub fn decided(&self, file: File) -> Option<&Decision> {
        self.earlier.iter().find(|decision| decision.target.key.file == file)
    }

    /// Returns the value that a file is going to have: its target, or else its present value.
    pub fn coming(&self, file: File) -> Option<&Value> {
        let target = self.targets.iter().find(|target| target.key.file == file);
        target.and_then(|target| target.value.as_ref()).or_else(|| self.observed.found_at(0, file))
    }
}
