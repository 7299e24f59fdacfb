//! What has to be stored before a write, so that a crash in the middle of it loses nothing.

use cgwarden_model::setting::Controller;

use super::{
    context::PlanContext,
    decide::{Action, Decision},
    target::Target,
};
use crate::ledger::{CgroupState, KnownValues};

/// Notes the way back and the coming value of each setting. Returns whether any of that is new,
/// in which case it must be committed before the first write.
pub fn prepare(cgroup: &mut CgroupState, decisions: &[Decision], context: PlanContext<'_>) -> bool {
    let (was_found_running, mut changed) = (*cgroup.was_found_running, false);
    for decision in decisions {
        changed |= cgroup.edit_known(&decision.target.key, |known| {
            keep_baseline(known, decision, was_found_running);
            keep_write_intent(known, decision, context);
        });
    }
    changed
}

/// Keeps what the file held before the agent first claimed or wrote it.
fn keep_baseline(known: &mut KnownValues, decision: &Decision, was_found_running: bool) {
    let Decision { target, found: Some(found), action, .. } = decision else { return };
    let key = &target.key;
    if key.file.controller() == Controller::Hugetlb && *action == Action::Write && !target.releases
    {
        known.untouched.get_or_insert_with(|| Box::new(found.clone()));
    }
    if target.manager.is_some() && !target.is_runtime_value() && known.baseline.is_none() {
        // A cgroup that was found with the desired value most likely has it from an earlier agent.
        let is_ours =
            was_found_running && *action == Action::Keep && !key.file.is_resized_by_kubelet();
        known.baseline = Some(if is_ours { key.default_value() } else { found.clone() });
    }
}

fn keep_write_intent(known: &mut KnownValues, decision: &Decision, context: PlanContext<'_>) {
    let Target { key, value: Some(value), relaxed: false, .. } = &decision.target else { return };
    let is_known =
        [known.last_verified.as_ref(), known.write_intent.as_deref()].contains(&Some(value));
    if decision.action != Action::Write || is_known {
        return;
    }
    // If the file has the earlier intent, that write happened just before a crash.
    if let Some(earlier) = known.write_intent.replace(Box::new(value.clone()))
        && decision.found.as_ref().is_some_and(|found| context.is_met(key, &earlier, found))
    {
        known.last_verified = Some(*earlier);
    }
}
