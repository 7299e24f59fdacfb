//! What to do about each setting, given what the kernel holds.

use std::time::Duration;

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Reading, State, Status, Value, v1},
};

use super::{
    Pass, Survey, Target, guard,
    target::{blocks_runtime, starves_start},
};
use crate::ledger::{Runtime, Time, Track, Unit, WindowKind};

/// This many repairs of one setting within [`FIGHT_SPAN`] are immediate.
pub(super) const FREE_REPAIRS: usize = 10;
pub(super) const FIGHT_SPAN: Duration = Duration::from_mins(1);
const CONTESTED_PAUSE: Duration = Duration::from_secs(1);
/// How long the runtime has to say whether a change is its own.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(5);

/// What is to happen to one setting.
#[derive(Clone, Debug)]
pub struct Decision {
    pub target: Target,
    /// What the kernel holds; if a level differs from the target, what that one holds.
    pub found: Option<Value>,
    pub cause: Cause,
    pub action: Action,
}

/// Why a file does not hold its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The target is new.
    Change,
    /// The runtime, or the kernel as a side effect, overwrote it. This is not drift.
    Reapply,
    Drift,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The file holds its target.
    Keep,
    Write,
    /// The runtime changed these of its values without telling us.
    Adopt(Vec<(Key, Value)>),
    /// The runtime may have changed it without telling us, and is to be asked.
    Ask,
    /// Look again at that time.
    Wait(Time),
    /// Nothing is written until something changes.
    Hold(Status),
    /// Nothing is written now; try again with back-off.
    Retry(Status),
}

/// Decides each target. `runtime` is `None` for a pod.
pub fn judge(
    unit: &Unit,
    runtime: Option<&Runtime>,
    targets: &[Target],
    survey: &Survey,
    pass: Pass<'_>,
) -> Vec<Decision> {
    let mut decisions: Vec<Decision> = Vec::with_capacity(targets.len());
    let untracked = Track::default();
    for target in targets {
        let track = unit.tracks.get(&target.key).unwrap_or(&untracked);
        let case =
            Case { unit, runtime, track, target, targets, earlier: &decisions, survey, pass };
        decisions.push(case.decide());
    }
    decisions
}

/// Whether more repairs than are free fall in the last minute.
pub(super) fn is_over_budget(track: &Track, now: Time) -> bool {
    track.repairs.iter().filter(|time| **time + FIGHT_SPAN > now).count() >= FREE_REPAIRS
}

/// One setting with all that bears on it.
struct Case<'a> {
    unit: &'a Unit,
    runtime: Option<&'a Runtime>,
    track: &'a Track,
    target: &'a Target,
    targets: &'a [Target],
    /// The decisions on the settings that sort before this one.
    earlier: &'a [Decision],
    survey: &'a Survey,
    pass: Pass<'a>,
}

impl Case<'_> {
    fn decide(&self) -> Decision {
        let key = &self.target.key;
        let decision = |found: Option<&Value>, cause, action| Decision {
            target: self.target.clone(),
            found: found.cloned(),
            cause,
            action,
        };
        let hold = |status| decision(self.survey.found(key), Cause::Change, Action::Hold(status));
        let own = match self.survey.levels.first().and_then(|files| files.get(key)) {
            Some(Reading::Value(value)) => value,
            Some(Reading::NoFile) => {
                return hold(
                    State::Unsupported
                        .because("the kernel has no such file here, or its controller is off"),
                );
            }
            Some(Reading::Failed(why)) => {
                return decision(None, Cause::Change, Action::Retry(State::Refused.because(why)));
            }
            _ if self.pass.open_window(self.unit) == Some(WindowKind::Start) => {
                return hold(State::Pending.into());
            }
            _ => {
                return hold(
                    State::Unresolved
                        .because("the cgroup does not exist in this controller's hierarchy"),
                );
            }
        };
        let Some(value) = &self.target.value else {
            return hold(State::Pending.into());
        };
        if matches!(key.file, File::CpuWeight | File::CpuShares) {
            match self.idle_before_and_after() {
                (_, true) => return hold(State::Ineffective.because("the cgroup is idle")),
                // Leaving idle resets the weight.
                (true, false) if self.ban().is_none() => {
                    return decision(Some(own), Cause::Reapply, Action::Write);
                }
                _ => {}
            }
        }
        let Some((level, found)) =
            self.survey.differing(key, value, self.pass.world.node.page_size).next()
        else {
            return decision(Some(own), Cause::Change, Action::Keep);
        };
        let cause = match self.unit.settled.get(key) {
            _ if self.target.relaxed => Cause::Reapply,
            settled if settled != Some(value) || self.is_our_write(found) => Cause::Change,
            _ if self.unit.window.is_some() => Cause::Reapply,
            _ => Cause::Drift,
        };
        let action = self
            .adoption(own)
            .or_else(|| self.pod_resize(own))
            .filter(|_| !self.is_our_write(own))
            .or_else(|| self.leave_to_runtime(value, level, found))
            .or_else(|| self.pause(value, found, cause))
            .unwrap_or_else(|| self.write_if_safe(value, cause));
        decision(Some(found), cause, action)
    }

    /// Whether we wrote this, and were killed before we could store that we had.
    fn is_our_write(&self, found: &Value) -> bool {
        let key = &self.target.key;
        self.unit.intended.get(key).is_some_and(|intended| self.pass.is_met(key, intended, found))
    }

    fn by_runtime(&self) -> bool {
        self.target.manager == Some(Manager::Runtime)
    }

    /// Why nothing may be written, if that is so.
    fn ban(&self) -> Option<Status> {
        let (world, Target { releases, relaxed, .. }) = (self.pass.world, self.target);
        if world.restores() && *releases {
            return None;
        }
        if world.audit || world.reports_runtime && self.by_runtime() && !releases {
            return Some(State::Audit.because("the runtime's values are only reported"));
        }
        // Even in a pause, what we wrote must not fail the runtime's update.
        (self.unit.is_paused && !relaxed)
            .then(|| State::Paused.because("an operator has paused it"))
    }

    /// Kubelet resizes a pod with no hook, so a new value in one of its files is taken for that.
    fn pod_resize(&self, found: &Value) -> Option<Action> {
        let Target { key, manager, value, .. } = self.target;
        let is_known =
            |known: Option<&Value>| known.is_some_and(|known| self.pass.is_met(key, known, found));
        let (settled, is_lift) =
            (self.unit.settled.get(key)?, matches!(manager, None | Some(Manager::Operator(_))));
        let known = [value.as_ref(), Some(settled), self.unit.baselines.get(key)];
        let is_kubelets = key.file.is_in_requests() && !matches!(key.file, File::Cpus | File::Mems);
        (self.runtime.is_none() && is_lift && is_kubelets && !known.into_iter().any(is_known))
            .then(|| Action::Adopt(vec![(key.clone(), found.clone())]))
    }

    fn idle_before_and_after(&self) -> (bool, bool) {
        let is_idle = |value: Option<&Value>| value == Some(&Value::number(1));
        let before = (0..self.survey.levels.len())
            .any(|level| is_idle(self.survey.found_at(level, File::CpuIdle)));
        let written = self.decided(File::CpuIdle).filter(|idle| idle.action == Action::Write);
        (before, written.map_or(before, |idle| is_idle(idle.target.value.as_ref())))
    }

    fn decided(&self, file: File) -> Option<&Decision> {
        self.earlier.iter().find(|decision| decision.target.key.file == file)
    }

    /// Where a resize can have gone unannounced, a change to the runtime's values may be one.
    fn adoption(&self, found: &Value) -> Option<Action> {
        let (runtime, key, links) = (self.runtime?, &self.target.key, self.pass.world.links);
        let question = self.track.question.as_deref().filter(|question| question.found == *found);
        let was_deaf = self.unit.after_downtime || runtime.bypasses_proxy && !links.nri;
        // With nobody to ask, a higher claim's drift is far likelier than a resize beneath it.
        let blind = self.unit.is_in(WindowKind::Blind)
            || question.is_some()
            || was_deaf && !self.unit.is_in(WindowKind::Start) && (self.by_runtime() || links.cri);
        let unmoved =
            |known: Option<&Value>| known.is_some_and(|known| self.pass.is_met(key, known, found));
        // An update can pass through one value and come back, so the last one seen outranks the settled one.
        let last = self.track.found.as_ref();
        let known = [
            self.target.value.as_ref(),
            last.or(self.unit.settled.get(key)),
            last.or(self.unit.standing.get(key)),
        ];
        if !blind || known.into_iter().any(unmoved) || known[1..] == [None, None] {
            return None;
        }
        let mut lifted = v1::to_v2(key, |file| self.survey.found(&key.in_file(file)).cloned());
        lifted.retain(|(key, value)| {
            let holds = |known: &Value| {
                *known == value.or(known) || self.pass.is_met(key, known, &value.or(known))
            };
            runtime.claims.get(key).is_some_and(|claim| !holds(claim))
                && !runtime.carried.get(key).is_some_and(holds)
        });
        match question.map(|question| question.at) {
            _ if lifted.is_empty() => None,
            None if links.cri => Some(Action::Ask),
            Some(asked) if self.unit.answered > asked => None,
            Some(asked) if self.pass.now < asked + ANSWER_TIME => {
                Some(Action::Wait(asked + ANSWER_TIME))
            }
            _ => Some(Action::Adopt(lifted)),
        }
    }

    /// Within a window some writes are the runtime's to make, and some would get in its way.
    fn leave_to_runtime(&self, value: &Value, level: usize, found: &Value) -> Option<Action> {
        let (window, key) = (self.unit.window.filter(|_| !self.pass.closing)?, &self.target.key);
        let settled = self.unit.settled.get(key);
        let is_old =
            settled != Some(value) && settled.is_none_or(|old| self.pass.is_met(key, old, found));
        match window.kind {
            _ if self.target.relaxed => None,
            WindowKind::Start
                if starves_start(key.file, value)
                    || blocks_runtime(key.file, value) && !window.is_made =>
            {
                Some(Action::Hold(
                    State::Deferred.because("it is set once the runtime has started the container"),
                ))
            }
            // Only the runtime knows its curve.
            WindowKind::Start if matches!(value, Value::Shares(_)) && !window.is_made => {
                Some(Action::Wait(window.until))
            }
            WindowKind::Update if is_old && self.pass.now < window.grace() => {
                Some(Action::Wait(window.grace()))
            }
            // crun's child gets a new value a moment before or after its parent.
            WindowKind::Blind if level > 0 && self.by_runtime() => Some(Action::Wait(window.until)),
            _ => None,
        }
    }

    /// The back-off after a failure, and the slow pace of a fight.
    fn pause(&self, value: &Value, found: &Value, cause: Cause) -> Option<Action> {
        let Track { retry, repairs, contested, .. } = self.track;
        let unchanged = self.track.found.as_ref() == Some(found);
        let backing_off =
            retry.as_ref().filter(|retry| retry.value == *value && unchanged).map(|retry| retry.at);
        let fighting =
            cause != Cause::Change && (*contested || is_over_budget(self.track, self.pass.now));
        let paced = repairs.last().filter(|_| fighting).map(|last| *last + CONTESTED_PAUSE);
        let until = backing_off.max(paced)?;
        (until > self.pass.now && !self.pass.closing).then_some(Action::Wait(until))
    }

    fn write_if_safe(&self, value: &Value, cause: Cause) -> Action {
        if let Some(status) = self.ban() {
            return Action::Hold(status);
        }
        let key = &self.target.key;
        let fits = match key.file {
            file if !guard::is_bounded_by_parent(file, &self.pass.world.node) => Ok(()),
            File::Cpus | File::Mems => guard::fits_parent_set(key, value, self.survey),
            _ => guard::fits_parent_quota(v1::bandwidth(|file| self.coming(file)), self.survey),
        };
        let spares = match self.decided(File::MemoryLimit).map(|limit| &limit.action) {
            // The sum cannot go below a memory limit that stays up.
            Some(Action::Retry(_) | Action::Wait(_))
                if key.file == File::Memsw
                    && value.limit()
                        < self.survey.found_at(0, File::MemoryLimit).and_then(Value::limit) =>
            {
                Err(State::Deferred.because("the memory limit has to come down first"))
            }
            _ if self.target.force => Ok(()),
            _ => guard::spares_usage(key, value, self.survey, cause == Cause::Change),
        };
        fits.and(spares).map_or_else(Action::Retry, |()| Action::Write)
    }

    /// What a file is to hold: its target, or else what it has.
    fn coming(&self, file: File) -> Option<&Value> {
        let target = self.targets.iter().find(|target| target.key.file == file);
        target.and_then(|target| target.value.as_ref()).or_else(|| self.survey.found_at(0, file))
    }
}
