//! Moves one pod through a gated change: PreCheck, write, verify, settle and PostCheck.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cgwarden_model::{
    identity::{Level, PodUid},
    policy::{Manager, Version},
    setting::State,
};

use super::approval::{approve, find};
use crate::{
    claims::context::NodeContext,
    clock::Time,
    ledger::{CgroupState, Ledger, Managed, Pod, Transition, WindowKind},
};

/// The stage that a pod has reached in a gated change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The pod would be at its PreCheck, but an operator has paused it.
    Paused,
    PreCheck,
    /// The new values are being written. The text names one that is not in force yet.
    Verify(String),
    /// The pod is watched until this time, so that a bad value can show its effect.
    Settle(Time),
    PostCheck,
    Failed,
    /// The policy is as it was before, or has no rules any more.
    Reverted,
}

/// Where one pod is in the change of one policy.
#[derive(Clone, Debug, PartialEq)]
pub struct RolloutStep {
    /// This is `None` for the first check of a pod that has the readiness gate.
    pub policy: Option<Arc<str>>,
    pub phase: Phase,
    /// The names of the rule objects.
    pub gates: BTreeSet<String>,
    /// Whether the policy was deleted. Its rules may have gone with it.
    pub is_removal: bool,
    /// The version that is being rolled out. A check that passed for one version does not count for the next.
    target: Option<Version>,
}

impl Phase {
    /// The names of the phases in which a pod can stay.
    pub const NAMES: [&str; 6] = ["paused", "precheck", "verify", "settle", "postcheck", "failed"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::PreCheck => "precheck",
            Self::Verify(_) => "verify",
            Self::Settle(_) => "settle",
            Self::PostCheck => "postcheck",
            Self::Failed => "failed",
            Self::Reverted => "reverted",
        }
    }
}

fn cgroups_of<'a>(ledger: &'a Ledger, pod: &'a Pod) -> impl Iterator<Item = &'a CgroupState> {
    ledger.containers_of(pod).map(|container| &container.cgroup).chain([&pod.cgroup])
}

/// Moves a pod's transitions on as far as they go without a check, and returns where each one is.
/// `settle` is how long a verified change is watched before its PostCheck.
pub fn advance(
    ledger: &mut Ledger,
    context: &NodeContext,
    uid: &PodUid,
    now: Time,
    settle: Duration,
) -> Vec<RolloutStep> {
    let Some(pod) = ledger.pod(uid) else { return Vec::new() };
    let mut awaited = BTreeSet::new();
    if !pod.containers.is_empty() {
        awaited.extend(
            cgroups_of(ledger, pod).flat_map(|cgroup| cgroup.approvals.awaited.keys().cloned()),
        );
    }
    if awaited.is_empty() && !pod.is_in_rollout() {
        return Vec::new();
    }
    let (latest, mode) = (context.gated(&pod.subject(Level::Pod)), context.mode());
    let names: BTreeSet<_> = awaited.iter().chain(pod.transitions.keys()).cloned().collect();
    let step = |name: Arc<str>| {
        let (pod, target) = (ledger.pod(uid)?, find(&latest, &name).cloned());
        let present = context.catalog().version(&name);
        let last_listed = || {
            cgroups_of(ledger, pod)
                .find_map(|cgroup| cgroup.approvals.awaited.get(&name))
                .or(pod.transitions.get(&name).map(|transition| &transition.gates))
        };
        let gates =
            present.as_ref().map(|version| &version.policy.gates).or_else(last_listed)?.clone();
        let is_paused = |cgroup: &CgroupState| {
            cgroup.is_paused() && cgroup.approvals.awaited.contains_key(&name)
        };
        let phase = if !awaited.contains(&name) {
            let is_ungated = gates.is_empty() || mode.audit || mode.restores();
            advance_approved(ledger, uid, &name, target.as_ref(), is_ungated, (now, settle))?
        } else if cgroups_of(ledger, pod).any(is_paused) {
            Phase::Paused
        } else {
            Phase::PreCheck
        };
        Some(RolloutStep {
            policy: Some(name),
            phase,
            gates,
            is_removal: present.is_none(),
            target,
        })
    };
    let mut steps: Vec<_> = names.into_iter().filter_map(step).collect();
    if let Some(pod) = ledger.pod(uid)
        && pod.transitions.is_empty()
        && pod.deserves_readiness() == Some(false)
    {
        let enforcing =
            latest.iter().filter(|version| !context.audits(&version.policy) && !mode.restores());
        let gates = enforcing.flat_map(|version| version.policy.gates.iter().cloned()).collect();
        let phase = reason_unverified(ledger, pod, None).map_or(Phase::PostCheck, Phase::Verify);
        steps.push(RolloutStep { policy: None, phase, gates, is_removal: false, target: None });
    }
    steps
}

/// Moves on a change that has passed its PreCheck, and returns its phase.
fn advance_approved(
    ledger: &mut Ledger,
    uid: &PodUid,
    name: &Arc<str>,
    latest: Option<&Version>,
    is_ungated: bool,
    (now, settle): (Time, Duration),
) -> Option<Phase> {
    let pod = ledger.pod(uid)?;
    let (unverified, known) =
        (reason_unverified(ledger, pod, Some(name)), pod.transitions.get(name)?);
    let has_new_target = known.target.as_ref() != latest;
    if is_ungated || known.is_reverted || has_new_target && known.before.as_ref() == latest {
        ledger.edit_pod(uid)?.transitions.remove(name);
        return Some(Phase::Reverted);
    }
    let mut has_failed = known.has_failed;
    if has_new_target {
        // The new version needed no approval, because nothing is running or no value has changed.
        let versions = known.target.as_ref().zip(latest);
        has_failed &= versions.is_some_and(|(old, new)| old.policy.sets_the_same(&new.policy));
    }
    let verified_at = unverified.is_none().then(|| known.verified_at.unwrap_or(now));
    if has_new_target || verified_at != known.verified_at {
        let transition = ledger.edit_pod(uid)?.transitions.get_mut(name)?;
        transition.target = latest.cloned();
        (transition.has_failed, transition.verified_at) = (has_failed, verified_at);
    }
    Some(match (unverified, verified_at.map(|time| time + settle)) {
        _ if has_failed => Phase::Failed,
        (Some(reason), _) => Phase::Verify(reason),
        (_, Some(end)) if end > now => Phase::Settle(end),
        _ => Phase::PostCheck,
    })
}

/// Returns why the pod's settings from this policy do not count as verified yet. Without a policy,
/// it looks at the settings of every manager but the runtime.
fn reason_unverified(ledger: &Ledger, pod: &Pod, policy: Option<&Arc<str>>) -> Option<String> {
    let running = || ledger.containers_of(pod);
    let has_started = |name: &str| {
        running()
            .any(|container| container.name == name && !container.cgroup.is_in(WindowKind::Start))
    };
    let declared =
        pod.spec.iter().flat_map(|spec| &spec.containers).filter(|declared| !declared.is_init);
    let mut names = declared
        .map(|declared| &declared.name)
        .chain(running().map(|container| &container.name))
        .peekable();
    if names.peek().is_none() {
        return Some("no container is running".into());
    }
    if let Some(name) = names.find(|name| !has_started(name)) {
        return Some(format!("container {name} has not started"));
    }
    let counts = |manager: &Manager| match policy {
        Some(name) => *manager == Manager::Policy(Arc::clone(name)),
        None => *manager != Manager::Runtime,
    };
    cgroups_of(ledger, pod).find_map(|cgroup| {
        cgroup.keys().into_iter().find_map(|key| {
            let status = cgroup.status(&key)?;
            let managers = || {
                cgroup
                    .desired()
                    .get(&key)
                    .into_iter()
                    .flat_map(|desired| &desired.stack)
                    .map(|(manager, _)| manager)
            };
            // A value that is still to be put back has no manager left.
            let is_ending = cgroup.known(&key).baseline.is_some()
                && managers().all(|manager| *manager == Manager::Runtime);
            let is_stuck = matches!(
                status.state,
                State::Deferred | State::Refused | State::Contested | State::Paused
            );
            (status.state == State::Pending || is_stuck && (managers().any(counts) || is_ending))
                .then(|| format!("{key} is {status}"))
        })
    })
}

/// Takes a pod past the check that it is at. Resolve the pod and its containers afterwards.
pub fn pass_check(ledger: &mut Ledger, context: &NodeContext, uid: &PodUid, step: &RolloutStep) {
    let approved_before = ledger.pod(uid).zip(step.policy.as_ref()).and_then(|(pod, name)| {
        cgroups_of(ledger, pod)
            .filter(|cgroup| cgroup.approvals.awaited.contains_key(name))
            .find_map(|cgroup| find(&cgroup.approvals.versions, name).cloned())
    });
    let Some(pod) = ledger.edit_pod(uid) else { return };
    let Some(name) = &step.policy else {
        pod.has_passed_checks = true;
        return;
    };
    let earlier = pod.transitions.remove(name);
    if step.phase == Phase::PostCheck {
        return;
    }
    pod.has_passed_checks |=
        pod.spec.as_ref().is_some_and(|spec| spec.readiness_gate == Some(true));
    let transition = Transition {
        before: earlier.map_or(approved_before, |earlier| earlier.before),
        target: step.target.clone(),
        gates: step.gates.clone(),
        has_failed: false,
        is_reverted: false,
        verified_at: None,
    };
    pod.transitions.insert(Arc::clone(name), transition);
    for id in ledger.ids_in_pod(uid) {
        let latest =
            ledger.get(&id).and_then(Managed::in_pod).map(|one| context.gated(&one.subject()));
        if let Some((latest, mut cgroup)) = latest.zip(ledger.edit_cgroup(&id)) {
            approve(&mut cgroup, name, find(&latest, name));
        }
    }
}

#[cfg(test)]
mod tests;
