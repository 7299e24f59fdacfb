//! Decides what to do about each setting, given what its file holds.

use std::time::Duration;

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Reading, State, Status, Value, v1},
};

use super::{
    context::PlanContext,
    guard,
    mode::{WritePolicy, write_policy},
    observed::Observed,
    target::{Target, blocks_runtime, starves_start},
};
use crate::{
    clock::Time,
    ledger::{CgroupState, Managed, RuntimeValues, SettingState, WindowKind},
};

/// This many repairs of one setting within [`FIGHT_SPAN`] are immediate.
pub(super) const FREE_REPAIRS: usize = 10;
pub(super) const FIGHT_SPAN: Duration = Duration::from_mins(1);
/// The least time between two repairs of a contested setting.
const CONTESTED_INTERVAL: Duration = Duration::from_secs(1);
/// How long CRI has to say whether a change is the runtime's own.
pub(super) const CRI_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// What is to happen to one setting.
#[derive(Clone, Debug)]
pub struct Decision {
    pub target: Target,
    /// The value in the file. With crun's child it is the first value that differs from the target.
    pub found: Option<Value>,
    pub mismatch: Mismatch,
    pub action: Action,
}

/// Why a file does not have its target value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The target is new.
    Change,
    /// The runtime overwrote the value in a window, or the kernel did as a side effect. This is not drift.
    Reapply,
    /// Another process overwrote a value that was in force.
    Drift,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The file already has its target value.
    Keep,
    Write,
    /// Accept these values as a resize that no hook reported.
    Adopt(Vec<(Key, Value)>),
    /// Ask CRI whether the value is a resize that no hook reported.
    AskCri,
    /// Decide again at that time.
    Wait(Time),
    /// Write nothing until something changes.
    Skip(Status),
    /// Write nothing now, and try again with back-off.
    Retry(Status),
}

/// How a resize that no hook reported can reach a cgroup.
#[derive(Clone, Copy)]
pub enum Resizer<'a> {
    /// Kubelet writes a pod's cgroup itself.
    Kubelet,
    /// The runtime writes a container's cgroup, and these are the values that it is known to have.
    Runtime(&'a RuntimeValues),
    /// A dry run takes no value for a resize.
    Nobody,
}

impl<'a> From<Managed<'a>> for Resizer<'a> {
    fn from(managed: Managed<'a>) -> Self {
        match managed {
            Managed::Pod(_) => Self::Kubelet,
            Managed::Container(_, container) => Self::Runtime(&container.runtime),
        }
    }
}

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
        decisions.push(case.decide());
    }
    decisions
}

/// Whether the setting has used up its immediate repairs in the last minute.
pub(super) fn is_over_budget(setting: &SettingState, now: Time) -> bool {
    setting.repairs.iter().filter(|time| **time + FIGHT_SPAN > now).count() >= FREE_REPAIRS
}

/// One setting, with everything that its decision depends on.
struct Case<'a> {
    cgroup: &'a CgroupState,
    resizer: Resizer<'a>,
    setting: &'a SettingState,
    target: &'a Target,
    targets: &'a [Target],
    /// The decisions on the settings that sort before this one.
    earlier: &'a [Decision],
    observed: &'a Observed,
    context: PlanContext<'a>,
}

impl Case<'_> {
    fn decide(&self) -> Decision {
        let key = &self.target.key;
        let decision = |found: Option<&Value>, mismatch, action| Decision {
            target: self.target.clone(),
            found: found.cloned(),
            mismatch,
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
            return decision(Some(own), Mismatch::Change, Action::Keep);
        };
        let mismatch = self.mismatch(value, found);
        let action = self
            .possible_resize(own)
            .or_else(|| self.leave_to_runtime(value, dir, found))
            .or_else(|| self.delay(value, found, mismatch))
            .unwrap_or_else(|| self.write_if_safe(value, mismatch));
        decision(Some(found), mismatch, action)
    }

    fn mismatch(&self, value: &Value, found: &Value) -> Mismatch {
        let was_in_force = self.setting.known.last_verified.as_ref() == Some(value);
        if self.target.relaxed {
            Mismatch::Reapply
        } else if !was_in_force || self.is_our_write(found) {
            Mismatch::Change
        } else if self.cgroup.window().is_some() {
            Mismatch::Reapply
        } else {
            Mismatch::Drift
        }
    }

    /// Whether the agent wrote this value, and was killed before it could store that it had.
    fn is_our_write(&self, found: &Value) -> bool {
        self.is_any_of([self.setting.known.write_intent.as_deref()], found)
    }

    fn is_any_of<const N: usize>(&self, values: [Option<&Value>; N], found: &Value) -> bool {
        values
            .into_iter()
            .flatten()
            .any(|value| self.context.is_met(&self.target.key, value, found))
    }

    fn reason_not_to_write(&self) -> Option<Status> {
        match write_policy(self.context.mode, self.cgroup.is_paused(), self.target.purpose()) {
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

    fn decided(&self, file: File) -> Option<&Decision> {
        self.earlier.iter().find(|decision| decision.target.key.file == file)
    }

    /// Returns what to do if the value in the file may be a resize that no hook reported.
    fn possible_resize(&self, found: &Value) -> Option<Action> {
        match self.resizer {
            _ if self.is_our_write(found) => None,
            Resizer::Kubelet => self.pod_resize(found),
            Resizer::Runtime(runtime) => self.container_resize(runtime, found),
            Resizer::Nobody => None,
        }
    }

    /// Kubelet resizes a pod without any hook. So a new value in a pod's limit that an operator has
    /// raised, or that is being put back, counts as a resize.
    fn pod_resize(&self, found: &Value) -> Option<Action> {
        let (Target { key, manager, value, .. }, known) = (self.target, &self.setting.known);
        let last_verified = known.last_verified.as_ref()?;
        let is_raised = match manager {
            None | Some(Manager::Operator(_)) => true,
            // These managers set a pod's value outright, so another value is drift.
            Some(
                Manager::Runtime | Manager::Koordinator | Manager::Annotation | Manager::Policy(_),
            ) => false,
        };
        let is_kubelets = key.file.is_in_requests() && !matches!(key.file, File::Cpus | File::Mems);
        let is_known =
            self.is_any_of([value.as_ref(), Some(last_verified), known.baseline.as_ref()], found);
        (is_raised && is_kubelets && !is_known)
            .then(|| Action::Adopt(vec![(key.clone(), found.clone())]))
    }

    /// A change to one of the runtime's values may be a resize if the agent can have missed its hook.
    fn container_resize(&self, runtime: &RuntimeValues, found: &Value) -> Option<Action> {
        let (key, known, connections) =
            (&self.target.key, &self.setting.known, self.context.connections);
        let cri_check = self.setting.cri_check.as_deref().filter(|check| check.found == *found);
        let may_have_missed_update =
            self.cgroup.after_downtime || runtime.bypasses_proxy && !connections.nri;
        // Without CRI to ask, a change under a higher claim is far more likely drift than a resize.
        let may_be_resize = self.cgroup.is_in(WindowKind::Blind)
            || cri_check.is_some()
            || may_have_missed_update
                && !self.cgroup.is_in(WindowKind::Start)
                && (self.target.is_runtime_value() || connections.cri);
        // An update can pass through another value and come back, so the value that the last
        // reconcile found counts before the stored ones.
        let earlier = match &self.setting.found {
            Some(last) => [Some(last), None],
            None => [known.last_verified.as_ref(), known.tolerated.as_deref()],
        };
        let has_moved = earlier != [None, None]
            && !self.is_any_of(earlier, found)
            && !self.is_any_of([self.target.value.as_ref()], found);
        if !may_be_resize || !has_moved {
            return None;
        }
        let mut resized = v1::to_v2(key, |file| self.observed.found(&key.in_file(file)).cloned());
        resized.retain(|(key, value)| {
            let is_same = |known: &Value| {
                *known == value.or(known) || self.context.is_met(key, known, &value.or(known))
            };
            runtime.requested.get(key).is_some_and(|requested| !is_same(requested))
                && !runtime.replied.get(key).is_some_and(is_same)
        });
        match cri_check.map(|check| check.asked_at) {
            _ if resized.is_empty() => None,
            None if connections.cri => Some(Action::AskCri),
            // CRI has answered, and its values do not explain the change.
            Some(asked_at) if self.cgroup.last_cri_query > asked_at => None,
            Some(asked_at) if self.context.now < asked_at + CRI_CHECK_TIMEOUT => {
                Some(Action::Wait(asked_at + CRI_CHECK_TIMEOUT))
            }
            _ => Some(Action::Adopt(resized)),
        }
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

    /// Delays the write for the back-off after a failure, or to slow down a fight with another writer.
    fn delay(&self, value: &Value, found: &Value, mismatch: Mismatch) -> Option<Action> {
        let (SettingState { retry, repairs, is_contested, .. }, now) =
            (self.setting, self.context.now);
        let is_unchanged = self.setting.found.as_ref() == Some(found);
        let retry = retry.as_ref().filter(|retry| retry.value == *value && is_unchanged);
        let mut until = retry.map(|retry| retry.at);
        if mismatch != Mismatch::Change && (*is_contested || is_over_budget(self.setting, now)) {
            until = until.max(repairs.last().map(|last| *last + CONTESTED_INTERVAL));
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

    /// Returns the value that a file is going to have: its target, or else its present value.
    fn coming(&self, file: File) -> Option<&Value> {
        let target = self.targets.iter().find(|target| target.key.file == file);
        target.and_then(|target| target.value.as_ref()).or_else(|| self.observed.found_at(0, file))
    }
}
