//! What has to be stored before a write, so that a crash in the middle of it loses nothing.

use cgwarden_model::setting::{Controller, File, Key, Value};

use super::{
    context::PlanContext,
    decision::{Action, Decision, Mismatch},
    observed::Observed,
    order::{Reclaim, WriteStep},
    target::Target,
};
use crate::ledger::{CgroupState, KnownValues};

/// Notes the way back and the coming value of each setting. Returns whether any of that is new,
/// in which case it must be committed before the first write.
pub fn prepare(
    cgroup: &mut CgroupState,
    decisions: &[Decision],
    steps: &[WriteStep],
    observed: &Observed,
    context: PlanContext<'_>,
) -> bool {
    let (was_found_running, mut changed) = (*cgroup.was_found_running, false);
    for decision in decisions {
        let Target { key, value, .. } = &decision.target;
        // A derived protection that has come up to the file's value is no sign of an earlier agent.
        let is_above_claim = matches!(key.file, File::MemoryMin | File::MemoryLow)
            && cgroup.desired().get(key).is_some_and(|desired| desired.value() != value.as_ref());
        changed |= cgroup.edit_known(key, |known| {
            keep_baseline(known, decision, was_found_running && !is_above_claim);
            keep_write_intent(known, decision, context);
            keep_weight_before_idle(known, decision, observed);
        });
    }
    // With a baseline, a `memory.high` that was only lowered to reclaim is put back after a crash.
    for step in steps {
        if let Some(Reclaim { through_high: Some(before), .. }) = &step.reclaim {
            let key = File::MemoryHigh.into();
            changed |=
                cgroup.edit_known(&key, |known| _ = known.baseline.get_or_insert(before.clone()));
            cgroup.setting_mut(&key).deadline = Some(context.now);
        }
    }
    changed
}

fn keep_weight_before_idle(known: &mut KnownValues, decision: &Decision, observed: &Observed) {
    let Decision { target, action, mismatch, .. } = decision;
    let enters_idle = target.key.file == File::CpuIdle
        && *action == Action::Write
        && target.value == Some(Value::number(1));
    let Some((file, weight)) = observed.weight(0).filter(|_| enters_idle) else { return };
    // Another process that has turned idle off has reset the weight with it.
    let is_reset = *mismatch != Mismatch::Change && *weight == Key::from(file).default_value();
    if !is_reset || known.weight_before_idle.is_none() {
        known.weight_before_idle = Some(Box::new(weight.clone()));
    }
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
