//! Tells a resize that no hook reported from drift.

use std::time::Duration;

use cgwarden_model::{
    identity::TierPath,
    policy::Manager,
    setting::{File, Key, Value, v1},
};

use super::{
    case::Case,
    decision::{Action, Resizer},
    target::Target,
};
use crate::{
    clock::Time,
    ledger::{RuntimeValues, WindowKind},
};

/// How long CRI has to say whether a change is the runtime's own.
pub(super) const CRI_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

impl Case<'_> {
    /// Returns what to do if the value in the file may be a resize that no hook reported.
    pub(super) fn possible_resize(&self, found: &Value) -> Option<Action> {
        match self.resizer {
            _ if self.is_our_write(found) => None,
            Resizer::Tier(tier) => self.tier_change(tier, found),
            Resizer::Kubelet => self.pod_resize(found),
            Resizer::Runtime(runtime) => self.container_resize(runtime, found),
            Resizer::Nobody => None,
        }
    }

    /// Returns what to do if a derived claim has yet to learn a pod's own limit, which it raises. An
    /// audited one follows every change of that limit.
    pub(super) fn learn_pod_limit(&self, found: &Value) -> Option<Action> {
        let (key, known) = (&self.target.key, &self.setting.known);
        let desired = self.cgroup.desired().get(key).filter(|desired| desired.is_derived())?;
        let is_known = known.baseline.is_some()
            && (desired.winner.is_some()
                || self.is_our_write(found)
                || self.is_any_of([known.last_verified.as_ref(), known.baseline.as_ref()], found));
        let applies = matches!(self.resizer, Resizer::Kubelet) && key.file.is_limit();
        (applies && !is_known).then(|| Action::Adopt(vec![(key.clone(), found.clone())]))
    }

    /// CRI-O may have forgotten a resize of a container that was found running. So at the first look,
    /// the kernel's value replaces the one that CRI-O shows, unless the Pod spec has replaced it already.
    pub(super) fn learn_forgotten_resize(&self) -> Option<Action> {
        let (Resizer::Runtime(runtime), known) = (self.resizer, &self.setting.known) else {
            return None;
        };
        let is_first_look = *self.cgroup.was_found_running
            && self.cgroup.window().is_none()
            && self.setting.found.is_none()
            && known.last_verified.is_none();
        let file = self.target.key.file;
        let is_resizable = file.is_in_requests() || matches!(file, File::SwapMax | File::Memsw);
        if !self.context.connections.is_cri_o || !is_first_look || !is_resizable {
            return None;
        }
        if self.is_our_write(self.observed.found(&self.target.key)?) {
            return None;
        }
        let mut resized = self.differences(runtime, 0);
        resized.retain(|(key, _)| runtime.is_unconfirmed(key) || !key.file.is_resized_by_kubelet());
        (!resized.is_empty()).then_some(Action::Adopt(resized))
    }

    /// For the annotations `cpu-quota.crio.io` and `cpu-shared.crio.io`, CRI-O writes a container's quota
    /// and CPUs between NRI's `StartContainer` and `PostStartContainer`, and stores neither.
    pub(super) fn follow_start_hook(&self, dir: usize, found: &Value) -> Option<Action> {
        let Resizer::Runtime(runtime) = self.resizer else { return None };
        let is_starting = self.cgroup.is_in(WindowKind::Start)
            && self.cgroup.window().is_some_and(|window| window.is_configured);
        if !self.context.connections.is_cri_o
            || !is_starting
            || !matches!(self.target.key.file, File::CpuMax | File::CfsQuota | File::Cpus)
            || self.is_our_write(found)
            || self.is_any_of([self.setting.known.last_verified.as_ref()], found)
        {
            return None;
        }
        let written = self.differences(runtime, dir);
        (!written.is_empty()).then_some(Action::Adopt(written))
    }

    /// Returns what this file says in one directory, by cgroup v2 name, where that is neither what
    /// the runtime was asked for nor what a reply has given it.
    fn differences(&self, runtime: &RuntimeValues, dir: usize) -> Vec<(Key, Value)> {
        let key = &self.target.key;
        let read = |file| self.observed.dirs.get(dir)?.get(&key.in_file(file))?.value().cloned();
        let mut values = v1::to_v2(key, read);
        values.retain(|(key, value)| {
            let is_same = |known: &Value| {
                *known == value.or(known) || self.context.is_met(key, known, &value.or(known))
            };
            runtime.requested.get(key).is_some_and(|requested| !is_same(requested))
                && !runtime.replied.get(key).is_some_and(is_same)
        });
        values
    }

    /// Kubelet resizes a pod without any hook. So a new value in a pod's limit that a claim has
    /// raised, or that is being put back, counts as a resize.
    fn pod_resize(&self, found: &Value) -> Option<Action> {
        let Target { key, manager, .. } = self.target;
        let is_raised = match manager {
            None | Some(Manager::Operator(_)) => true,
            Some(Manager::Derived) => {
                let stack = self.cgroup.desired().get(key).map(|desired| &desired.stack);
                stack.into_iter().flatten().all(|(manager, _)| *manager != Manager::Koordinator)
            }
            // These managers set a pod's value outright, so another value is drift.
            Some(
                Manager::Runtime
                | Manager::Boost
                | Manager::Koordinator
                | Manager::Annotation
                | Manager::Policy(_)
                | Manager::Override(_),
            ) => false,
        };
        let is_kubelets = key.file.is_in_requests() && !matches!(key.file, File::Cpus | File::Mems);
        if is_raised && is_kubelets { self.adopt_if_new(found) } else { None }
    }

    /// A tier belongs to kubelet and the administrator, so a new value is their new baseline. The
    /// exception is an earlier value of the agent's, which systemd writes until it has the latest.
    fn tier_change(&self, tier: &TierPath, found: &Value) -> Option<Action> {
        let writer = self.setting.foreign_write.as_ref().and_then(|write| write.writer.as_ref());
        let may_be_outdated = self.context.connections.systemd
            && tier.as_str().rsplit('.').next() == Some("slice")
            && *self.cgroup.systemd_pending
            && writer.is_none_or(|writer| writer.pid == 1);
        if may_be_outdated { None } else { self.adopt_if_new(found) }
    }

    fn adopt_if_new(&self, found: &Value) -> Option<Action> {
        let (Target { key, value, .. }, known) = (self.target, &self.setting.known);
        let expected =
            [value.as_ref(), Some(known.last_verified.as_ref()?), known.baseline.as_ref()];
        (!self.is_any_of(expected, found))
            .then(|| Action::Adopt(vec![(key.clone(), found.clone())]))
    }

    /// A change to one of the runtime's values may be a resize if the agent can have missed its hook.
    fn container_resize(&self, runtime: &RuntimeValues, found: &Value) -> Option<Action> {
        let (key, known, connections) =
            (&self.target.key, &self.setting.known, self.context.connections);
        if key.file == File::Memsw
            && let Some(until) = self.memory_limit_in_doubt_until()
        {
            return Some(Action::Wait(until));
        }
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
        let resized = self.differences(runtime, 0);
        let update = self.cgroup.window().filter(|window| window.kind == WindowKind::Update);
        let end_of_update = update.map(|window| window.until);
        match cri_check.map(|check| check.asked_at) {
            _ if resized.is_empty() => None,
            // CRI-O's answer would prove nothing, because it may have restarted since.
            _ if connections.is_cri_o => Some(Action::Adopt(resized)),
            None if connections.cri => Some(Action::AskCri),
            // CRI has answered, and its values do not explain the change.
            Some(asked_at) if self.cgroup.last_cri_query > asked_at => None,
            // CRI's answer does not count in an update window, so it is asked again afterwards.
            Some(asked_at)
                if let Some(end) = end_of_update
                    && asked_at < end =>
            {
                Some(if self.context.now < end { Action::Wait(end) } else { Action::AskCri })
            }
            Some(asked_at) if self.context.now < asked_at + CRI_CHECK_TIMEOUT => {
                Some(Action::Wait(asked_at + CRI_CHECK_TIMEOUT))
            }
            _ => Some(Action::Adopt(resized)),
        }
    }

    /// On v1 the sum of memory and swap moves with the memory limit, so it waits while CRI is asked
    /// about that.
    fn memory_limit_in_doubt_until(&self) -> Option<Time> {
        let is_asked = self.cgroup.setting(&File::MemoryLimit.into())?.cri_check.is_some();
        match self.decided(File::MemoryLimit)?.action {
            Action::AskCri => Some(self.context.now + CRI_CHECK_TIMEOUT),
            Action::Wait(until) if is_asked => Some(until),
            _ => None,
        }
    }
}
