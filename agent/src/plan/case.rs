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
    /// Whether this value comes from a write of the agent that was never verified, because the agent
    /// was killed or the kernel calls the partition invalid.
    pub fn is_our_write(&self, found: &Value) -> bool {
        let intent = self.setting.known.write_intent.as_deref();
        self.is_any_of([intent], found) || intent.is_some_and(|one| found.is_invalid_partition(one))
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
