//! Decides what to do about each setting, given what its file holds.

use std::time::Duration;

use cgwarden_model::setting::{Controller, File, Key, Reading, State, Status, Value, systemd, v1};

use super::{
    case::Case,
    context::PlanContext,
    decision::{Action, Decision, Mismatch, Resizer},
    guard,
    mode::{Purpose, WritePolicy, write_policy},
    observed::Observed,
    target::{Target, blocks_runtime, starves_start},
};
use crate::{
    clock::Time,
    ledger::{CgroupState, SettingState, WindowKind},
};

/// This many repairs of one setting within [`FIGHT_SPAN`] are immediate.
pub(super) const FREE_REPAIRS: usize = 10;
pub(super) const FIGHT_SPAN: Duration = Duration::from_mins(1);
/// The least time between two repairs of a contested setting.
const CONTESTED_INTERVAL: Duration = Duration::from_secs(1);
/// The pod's reconcile has its containers looked at again. This is for a claim that ends before it.
const WAIT_FOR_POD: Duration = Duration::from_secs(1);

/// Returns a decision for each target.
pub fn decide(
    cgroup: &CgroupState,
    resizer: Resizer<'_>,
    targets: &[Target],
    observed: &Observed,
    context: PlanContext<'_>,
) -> Vec<Decision> {
    let mut decisions: Vec<Decision> = Vec::with_capacity(targets.len());
    let new_setting = SettingState::default();
    for target in targets {
        let setting = cgroup.setting(&target.key).unwrap_or(&new_setting);
        let earlier = &decisions;
        let case = Case { cgroup, resizer, setting, target, targets, earlier, observed, context };
        let fitted = case.fitted_target();
        let case = Case { target: fitted.as_ref().unwrap_or(target), ..case };
        let decision = case.decide();
        decisions.push(case.keep_value_in_force(&decision).unwrap_or(decision));
    }
    decisions
}

/// Whether the setting has used up its immediate repairs in the last minute.
pub(super) fn is_over_budget(setting: &SettingState, now: Time) -> bool {
    setting.repairs.iter().filter(|time| **time + FIGHT_SPAN > now).count() >= FREE_REPAIRS
}

/// Returns the earliest time for the next repair of a contested setting.
pub fn next_slowed_repair(setting: &SettingState) -> Option<Time> {
    setting.repairs.last().map(|last| *last + CONTESTED_INTERVAL)
}

impl Case<'_> {
    fn decide(&self) -> Decision {
        let key = &self.target.key;
        let decision = |found: Option<&Value>, mismatch, action| Decision {
            target: self.target.clone(),
            found: found.cloned(),
            mismatch,
            weight_after_idle: self.weight_after_idle(),
            action,
        };
        let skip =
            |status| decision(self.observed.found(key), Mismatch::Change, Action::Skip(status));
        let own = match self.observed.dirs.first().and_then(|files| files.get(key)) {
            Some(Reading::Value(value)) => value,
            Some(Reading::NoFile) => {
                let reason = "the kernel has no such file here, or its controller is off";
                return skip(State::Unsupported.because(reason));
            }
            Some(Reading::Failed(why)) => {
                return decision(
                    None,
                    Mismatch::Change,
                    Action::Retry(State::Refused.because(why)),
                );
            }
            _ if self.context.open_window(self.cgroup) == Some(WindowKind::Start) => {
                return skip(State::Pending.into());
            }
            _ => {
                let reason = "the cgroup does not exist in this controller's hierarchy";
                return skip(State::Unresolved.because(reason));
            }
        };
        if let Some(action) = self.learn_pod_limit(own).or_else(|| self.learn_forgotten_resize()) {
            return decision(Some(own), Mismatch::Change, action);
        }
        let Some(value) = &self.target.value else {
            return skip(State::Pending.into());
        };
        if matches!(key.file, File::CpuWeight | File::CpuShares) {
            match self.idle_before_and_after() {
                (_, true) => return skip(State::Ineffective.because("the cgroup is idle")),
                // The kernel resets the weight when a cgroup leaves idle.
                (true, false) if self.reason_not_to_write().is_none() => {
                    return decision(Some(own), Mismatch::Reapply, Action::Write);
                }
                _ => {}
            }
        }
        let page_size = self.context.node.page_size;
        let Some((dir, found)) = self.observed.differing(key, value, page_size).next() else {
            // The agent may have been killed between the two writes that leave idle.
            let lacks_weight = self.weight_after_idle().zip(self.observed.weight(0)).is_some_and(
                |(kept, (file, found))| kept != *found && *found == Key::from(file).default_value(),
            );
            let may_write = lacks_weight && self.reason_not_to_write().is_none();
            let action = if may_write { Action::Write } else { Action::Keep };
            return decision(Some(own), Mismatch::Change, action);
        };
        let mismatch = self.mismatch(value, found);
        let action = self
            .possible_resize(own)
            .or_else(|| self.follow_start_hook(dir, found))
            .or_else(|| self.leave_to_runtime(value, dir, found))
            .or_else(|| self.delay(value, found, mismatch))
            .unwrap_or_else(|| self.write_if_safe(value, mismatch));
        decision(Some(found), mismatch, action)
    }

    fn weight_after_idle(&self) -> Option<Value> {
        let is_weight = |other: &Target| {
            matches!(other.key.file, File::CpuWeight | File::CpuShares) && other.value.is_some()
        };
        let kept = self.setting.known.weight_before_idle.as_deref()?;
        let leaves_idle = self.target.value == Some(Value::number(0));
        (leaves_idle && !self.targets.iter().any(is_weight)).then(|| kept.clone())
    }

    /// While a new value has to wait, the one that was in force is kept. Returns the decision to
    /// put that one back, if another process has overwritten it.
    fn keep_value_in_force(&self, decision: &Decision) -> Option<Decision> {
        let (Target { key, value, .. }, known) = (self.target, &self.setting.known);
        let (value, found) = (value.as_ref()?, decision.found.as_ref()?);
        let was_refused = self.setting.retry.as_ref().is_some_and(|retry| retry.value == *value);
        let status = match &decision.action {
            Action::Retry(status) => status,
            Action::Write if was_refused && self.setting.status.state == State::Refused => {
                &self.setting.status
            }
            _ => return None,
        };
        let kept = known.last_verified.as_ref().or(known.baseline.as_ref())?;
        let of_runtime = self.cgroup.desired().get(key).and_then(|desired| desired.runtime_value());
        let is_expected =
            self.is_any_of([Some(kept), of_runtime], found) || self.is_our_write(found);
        if kept == value || is_expected || self.cgroup.window().is_some() {
            return None;
        }
        let target = Target {
            value: Some(kept.clone()),
            releases: false,
            waiting: Some(Box::new((value.clone(), status.clone()))),
            ..self.target.clone()
        };
        Some(Case { target: &target, ..*self }.decide())
    }

    fn mismatch(&self, value: &Value, found: &Value) -> Mismatch {
        let was_in_force = self.setting.known.last_verified.as_ref() == Some(value)
            || self.target.waiting.is_some();
        if self.target.relaxed {
            Mismatch::Reapply
        } else if !was_in_force || self.is_our_write(found) {
            Mismatch::Change
        } else if self.cgroup.window().is_some()
            || matches!(self.resizer, Resizer::Tier(_))
            || self.was_reset_by_systemd(found)
        {
            Mismatch::Reapply
        } else {
            Mismatch::Drift
        }
    }

    /// Whenever systemd rewrites a unit's files, as at a restart of kubelet, it gives the default to
    /// those that the agent keeps no property for.
    fn was_reset_by_systemd(&self, found: &Value) -> bool {
        let key = &self.target.key;
        let writer = self.setting.foreign_write.as_ref().and_then(|write| write.writer.as_ref());
        self.context.connections.systemd
            && writer.is_some_and(|writer| writer.pid == 1)
            && !systemd::has_property(key.file)
            && *found == key.default_value()
            && systemd::rewritten(self.context.node).contains(key)
    }

    fn reason_not_to_write(&self) -> Option<Status> {
        let file = self.target.key.file;
        let is_overwritten = matches!(self.resizer, Resizer::Runtime(_))
            && self.cgroup.is_in(WindowKind::Update)
            && (file.is_in_requests() || file == File::Memsw);
        // Even in a pause, a stopping agent leaves no boost behind, and nothing that blocks a resize.
        let last_verified = self.setting.known.last_verified.as_ref();
        let is_withdrawn = self.context.mode.is_stopping
            && file.controller() == Controller::Cpu
            && self
                .observed
                .found(&self.target.key)
                .is_some_and(|found| self.is_any_of([last_verified], found));
        let purpose = match self.target.purpose() {
            Purpose::Release if is_withdrawn => Purpose::MakeWayForUpdate,
            Purpose::Claim if is_overwritten => Purpose::FinishUpdate,
            purpose => purpose,
        };
        match write_policy(self.context.mode, self.cgroup.is_paused(), purpose) {
            WritePolicy::Allowed | WritePolicy::DirectOnly => None,
            WritePolicy::Audited => {
                Some(State::Audit.because("the runtime's values are only reported"))
            }
            WritePolicy::Paused => Some(State::Paused.because("an operator has paused it")),
        }
    }

    fn idle_before_and_after(&self) -> (bool, bool) {
        let is_idle = |value: Option<&Value>| value == Some(&Value::number(1));
        let before = (0..self.observed.dirs.len())
            .any(|dir| is_idle(self.observed.found_at(dir, File::CpuIdle)));
        let written = self.decided(File::CpuIdle).filter(|idle| idle.action == Action::Write);
        (before, written.map_or(before, |idle| is_idle(idle.target.value.as_ref())))
    }

    /// In a window, some writes are left to the runtime, and others would make its writes fail.
    fn leave_to_runtime(&self, value: &Value, dir: usize, found: &Value) -> Option<Action> {
        let (window, key) = (self.cgroup.window()?, &self.target.key);
        if self.context.closes_window || self.target.relaxed {
            return None;
        }
        let last_verified = self.setting.known.last_verified.as_ref();
        let has_old_value = last_verified != Some(value)
            && last_verified.is_none_or(|old| self.context.is_met(key, old, found));
        let is_paired = self.is_in_claimed_v1_pair();
        match window.kind {
            WindowKind::Start
                if starves_start(key.file, value)
                    || blocks_runtime(key.file, value) && !window.is_configured =>
            {
                let reason = "it is set once the runtime has started the container";
                Some(Action::Skip(State::Deferred.because(reason)))
            }
            // Only the runtime knows by which curve it turns shares into a weight.
            WindowKind::Start if matches!(value, Value::Shares(_)) && !window.is_configured => {
                Some(Action::Wait(window.until))
            }
            WindowKind::Start if is_paired && !window.is_configured => {
                Some(Action::Wait(window.until))
            }
            // NRI says when an update is over.
            WindowKind::Update if is_paired && self.context.connections.nri => {
                Some(Action::Wait(window.until))
            }
            WindowKind::Update | WindowKind::Blind
                if is_paired && self.context.now < window.grace() =>
            {
                Some(Action::Wait(window.grace()))
            }
            // Protection has to come down before the limit does, or the runtime's write can kill.
            WindowKind::Update if key.file == File::MemoryMin && value.limit() < found.limit() => {
                None
            }
            WindowKind::Update if has_old_value && self.context.now < window.grace() => {
                Some(Action::Wait(window.grace()))
            }
            // crun's child gets a new value a moment before or after its parent.
            WindowKind::Blind if dir > 0 && self.target.is_runtime_value() => {
                Some(Action::Wait(window.until))
            }
            _ => None,
        }
    }

    /// The runtime writes some v1 files in pairs, and another value in between can make the kernel
    /// refuse its second write. A claim on one file counts for both: the sum of memory and swap
    /// follows a claimed memory limit, even where the swap is the runtime's.
    fn is_in_claimed_v1_pair(&self) -> bool {
        let pair = match self.target.key.file {
            File::MemoryLimit | File::Memsw => [File::MemoryLimit, File::Memsw],
            File::CfsQuota | File::CfsPeriod => [File::CfsQuota, File::CfsPeriod],
            _ => return false,
        };
        let is_claimed = |one: &Target| pair.contains(&one.key.file) && !one.is_runtime_value();
        matches!(self.resizer, Resizer::Runtime(_)) && self.targets.iter().any(is_claimed)
    }

    /// Delays the write for the back-off after a failure, or to slow down a fight with another writer.
    fn delay(&self, value: &Value, found: &Value, mismatch: Mismatch) -> Option<Action> {
        let (SettingState { retry, is_contested, .. }, now) = (self.setting, self.context.now);
        let is_unchanged = self.setting.found.as_ref() == Some(found);
        let retry = retry.as_ref().filter(|retry| retry.value == *value && is_unchanged);
        let mut until = retry.map(|retry| retry.at);
        if mismatch != Mismatch::Change && (*is_contested || is_over_budget(self.setting, now)) {
            until = until.max(next_slowed_repair(self.setting));
        }
        let until = until?;
        (until > now && !self.context.closes_window).then_some(Action::Wait(until))
    }

    /// Returns [`Action::Write`] if the mode allows it and the guard agrees.
    fn write_if_safe(&self, value: &Value, mismatch: Mismatch) -> Action {
        if let Some(status) = self.reason_not_to_write() {
            return Action::Skip(status);
        }
        let key = &self.target.key;
        if guard::waits_for_pods_cpuset(key.file, self.context.unsettled_above, self.context.node) {
            return Action::Wait(self.context.now + WAIT_FOR_POD);
        }
        let fits_parent = match key.file {
            file if !guard::is_bounded_by_parent(file, self.context.node) => Ok(()),
            File::Cpus | File::Mems => guard::fits_parent_set(key, value, self.observed),
            _ => guard::fits_parent_quota(v1::bandwidth(|file| self.coming(file)), self.observed),
        };
        let spares_usage = match self.decided(File::MemoryLimit).map(|limit| &limit.action) {
            // On v1 the sum of memory and swap cannot go below a memory limit that stays up.
            Some(Action::Retry(_) | Action::Wait(_))
                if key.file == File::Memsw
                    && value.limit()
                        < self.observed.found_at(0, File::MemoryLimit).and_then(Value::limit) =>
            {
                Err(State::Deferred.because("the memory limit has to come down first"))
            }
            _ if self.target.force => Ok(()),
            _ => guard::spares_usage(key, value, self.observed, mismatch == Mismatch::Change),
        };
        fits_parent.and(spares_usage).map_or_else(Action::Retry, |()| Action::Write)
    }
}
