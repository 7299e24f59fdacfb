//! One pod's way through a gated change: PreCheck, write, verify, settle, PostCheck.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cgwarden_model::{
    identity::PodUid,
    policy::{Manager, Version},
    setting::State,
};
use serde::{Deserialize, Serialize};

use super::{
    Ledger, Pod, Time, Unit, WindowKind, World,
    approval::{find, with},
};

/// From a change's PreCheck until its PostCheck. The pod counts as unavailable meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transition {
    /// A return to this needs no gate.
    pub(super) before: Option<Version>,
    target: Option<Version>,
    /// The rules that the policy named at the PreCheck.
    gates: BTreeSet<String>,
    /// Whether a process was OOM-killed since the change.
    pub has_failed: bool,
    pub(super) is_reverted: bool,
    #[serde(skip)]
    verified: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It would be at PreCheck, but nothing may be written.
    Paused,
    PreCheck,
    /// With what is not in force yet.
    Verify(String),
    /// Until then, a bad value has time to show.
    Settle(Time),
    PostCheck,
    Failed,
    /// The policy is as it was before, or has no rules any more.
    Reverted,
}

/// Where one pod is with one policy.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// `None` for the first check of a pod that has the readiness gate.
    pub policy: Option<Arc<str>>,
    pub phase: Phase,
    /// The names of the rule objects.
    pub gates: BTreeSet<String>,
    /// Whether the policy was deleted. Its rules may have gone with it.
    pub is_removal: bool,
    /// An answer about one version says nothing of the next.
    target: Option<Version>,
}

impl Phase {
    /// Those in which a pod can stay.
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

impl Pod {
    /// What its readiness gate should say, if it has one.
    pub fn deserves_readiness(&self) -> Option<bool> {
        let is_open = self.spec.as_ref()?.readiness_gate?;
        Some((is_open || self.is_checked) && self.transitions.is_empty())
    }

    /// Whether it may have any step, short of one that a cgroup awaits.
    pub fn is_under_way(&self) -> bool {
        !self.transitions.is_empty() || self.deserves_readiness() == Some(false)
    }
}

impl Ledger {
    fn units<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Unit> {
        self.containers_of(pod).map(|container| &container.unit).chain([&pod.unit])
    }

    /// Moves a pod's transitions on as far as they go without a check, and says where each is.
    pub fn steps(&mut self, uid: &PodUid, world: &World, now: Time, settle: Duration) -> Vec<Step> {
        let Some(pod) = self.pod(uid) else { return Vec::new() };
        let awaiting = self.units(pod).filter(|_| !pod.containers.is_empty());
        let awaited: BTreeSet<_> =
            awaiting.flat_map(|unit| unit.approvals.awaited.keys().cloned()).collect();
        if awaited.is_empty() && !pod.is_under_way() {
            return Vec::new();
        }
        let latest = world.gated(&pod.subject(None));
        let names: BTreeSet<_> = awaited.iter().chain(pod.transitions.keys()).cloned().collect();
        let step = |name: Arc<str>| {
            let (pod, target) = (self.pod(uid)?, find(&latest, &name).cloned());
            let present = world.catalog.version(&name);
            let last_named = || {
                self.units(pod)
                    .find_map(|unit| unit.approvals.awaited.get(&name))
                    .or(pod.transitions.get(&name).map(|transition| &transition.gates))
            };
            let gates =
                present.as_ref().map(|version| &version.policy.gates).or_else(last_named)?.clone();
            let phase = if !awaited.contains(&name) {
                let is_lifted = gates.is_empty() || world.audit || world.restores();
                self.follow(uid, &name, target.as_ref(), is_lifted, (now, settle))?
            } else if self
                .units(pod)
                .any(|unit| unit.is_paused && unit.approvals.awaited.contains_key(&name))
            {
                Phase::Paused
            } else {
                Phase::PreCheck
            };
            Some(Step { policy: Some(name), phase, gates, is_removal: present.is_none(), target })
        };
        let mut steps: Vec<_> = names.into_iter().filter_map(step).collect();
        if let Some(pod) = self
            .pod(uid)
            .filter(|pod| pod.transitions.is_empty() && pod.deserves_readiness() == Some(false))
        {
            let enforcing =
                latest.iter().filter(|version| !world.audits(&version.policy) && !world.restores());
            let gates =
                enforcing.flat_map(|version| version.policy.gates.iter().cloned()).collect();
            let phase = self.unverified(pod, None).map_or(Phase::PostCheck, Phase::Verify);
            steps.push(Step { policy: None, phase, gates, is_removal: false, target: None });
        }
        steps
    }

    /// The version that the cgroups which await a policy have of it.
    fn approved<'a>(&'a self, pod: &'a Pod, name: &Arc<str>) -> Option<&'a Version> {
        self.units(pod)
            .filter(|unit| unit.approvals.awaited.contains_key(name))
            .find_map(|unit| find(&unit.approvals.versions, name))
    }

    /// The phase of a change that has been approved.
    fn follow(
        &mut self,
        uid: &PodUid,
        name: &Arc<str>,
        latest: Option<&Version>,
        is_lifted: bool,
        (now, settle): (Time, Duration),
    ) -> Option<Phase> {
        let pod = self.pod(uid)?;
        let (unverified, known) = (self.unverified(pod, Some(name)), pod.transitions.get(name)?);
        let has_moved = known.target.as_ref() != latest;
        if is_lifted || known.is_reverted || has_moved && known.before.as_ref() == latest {
            self.edit_pod(uid)?.transitions.remove(name);
            return Some(Phase::Reverted);
        }
        if has_moved {
            // It needed no approval: nothing is running, or no value has changed.
            let is_same = known
                .target
                .as_ref()
                .zip(latest)
                .is_some_and(|(old, new)| old.policy.sets_the_same(&new.policy));
            let transition = self.edit_pod(uid)?.transitions.get_mut(name)?;
            (transition.target, transition.has_failed) =
                (latest.cloned(), transition.has_failed && is_same);
        }
        let transition = self.pod_mut(uid)?.transitions.get_mut(name)?;
        transition.verified = unverified.is_none().then(|| transition.verified.unwrap_or(now));
        Some(match (unverified, transition.verified.map(|time| time + settle)) {
            _ if transition.has_failed => Phase::Failed,
            (Some(why), _) => Phase::Verify(why),
            (_, Some(end)) if end > now => Phase::Settle(end),
            _ => Phase::PostCheck,
        })
    }

    /// What keeps one policy's settings from counting as verified, or else anyone's but the runtime's.
    fn unverified(&self, pod: &Pod, policy: Option<&Arc<str>>) -> Option<String> {
        let running = || self.containers_of(pod);
        let is_up = |name: &str| {
            running()
                .any(|container| container.name == name && !container.unit.is_in(WindowKind::Start))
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
        if let Some(name) = names.find(|name| !is_up(name)) {
            return Some(format!("container {name} has not started"));
        }
        let counts = |manager: &Manager| {
            policy.map_or(*manager != Manager::Runtime, |name| {
                *manager == Manager::Policy(Arc::clone(name))
            })
        };
        self.units(pod).find_map(|unit| {
            unit.keys().into_iter().find_map(|key| {
                let (status, want) = (unit.status(&key)?, unit.wanted.get(&key));
                let is_theirs =
                    want.is_some_and(|want| want.stack.iter().any(|(manager, _)| counts(manager)));
                // A value that is still to be put back has no manager left.
                let is_ending = unit.baselines.contains_key(&key)
                    && want.is_none_or(|want| {
                        want.stack.iter().all(|(manager, _)| *manager == Manager::Runtime)
                    });
                let is_stuck = matches!(
                    status.state,
                    State::Deferred | State::Refused | State::Contested | State::Paused
                );
                (status.state == State::Pending || is_stuck && (is_theirs || is_ending))
                    .then(|| format!("{key} is {status}"))
            })
        })
    }

    /// Takes a pod past the check that it is at. Resolve its family afterwards.
    pub fn pass(&mut self, uid: &PodUid, step: &Step, world: &World) -> Option<()> {
        let Some(name) = step.policy.as_ref() else {
            self.pod_mut(uid)?.is_checked = true;
            return Some(());
        };
        let before = self.approved(self.pod(uid)?, name).cloned();
        let pod = self.edit_pod(uid)?;
        let earlier = pod.transitions.remove(name);
        if step.phase == Phase::PostCheck {
            return Some(());
        }
        pod.is_checked |= pod.spec.as_ref().is_some_and(|spec| spec.readiness_gate == Some(true));
        let before = earlier.map_or(before, |earlier| earlier.before);
        let transition = Transition {
            before,
            target: step.target.clone(),
            gates: step.gates.clone(),
            has_failed: false,
            is_reverted: false,
            verified: None,
        };
        pod.transitions.insert(Arc::clone(name), transition);
        for id in self.family_ids(uid) {
            let (pod, container) = self.family(&id)?;
            let latest = world.gated(&pod.running(container));
            let approvals = &mut self.unit_mut(&id)?.approvals;
            approvals.versions = with(&approvals.versions, name, find(&latest, name));
            self.mark_unsaved(id);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests;
