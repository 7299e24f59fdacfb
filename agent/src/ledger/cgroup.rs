//! The enforcement state of one cgroup: its window, its desired values and its settings.

use std::sync::Arc;

use cgwarden_model::{
    policy::Manager,
    setting::{BySetting, File, Key, Limit, Settings, State, Status, Value, v1},
};

use super::{
    desired::{Desired, DesiredSettings},
    needs::Needs,
    persisted::Persisted,
    rollout::Approvals,
    setting::{KnownValues, SettingState},
    window::{Window, WindowChange, WindowKind},
};
use crate::clock::Time;

/// The enforcement state of a cgroup. Its keys name this node's real files, so on cgroup v1 they are
/// v1 files.
#[derive(Debug, Default)]
pub struct CgroupState {
    window: Persisted<Option<Window>>,
    settings: BySetting<SettingState>,
    /// Whether a setting with stored values has been removed since the last save.
    has_unsaved_removal: bool,
    desired: DesiredSettings,
    /// This is `None` until the cgroup has been resolved.
    needs: Option<Needs>,
    /// The bytes of `memory.min` that count against the node's cap for this cgroup.
    pub(super) protected: Persisted<u64>,
    pub lift: Persisted<Option<Lift>>,
    is_paused: bool,
    denied_by: Option<Arc<str>>,
    generation: u64,
    pub approvals: Persisted<Approvals>,
    /// Whether the cgroup ran before the agent knew of it. Its values may then be an earlier agent's.
    pub was_found_running: Persisted<bool>,
    /// Whether systemd's properties may still differ from the files.
    pub systemd_pending: Persisted<bool>,
    /// Whether systemd ends the cgroup's unit at any OOM kill in it. This is `None` until it has said.
    pub unit_ends_on_oom: Option<bool>,
    /// How often the cgroup has drifted since the agent started.
    pub drifts: u64,
    /// The start time of the last completed CRI query about this container.
    pub last_cri_query: Time,
    /// Whether the cgroup was loaded from the store and has not been reconciled in full since.
    pub after_downtime: bool,
}

/// How far the lifting of a `memory.high` that has stalled its workload has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lift {
    /// The next reconcile writes the runtime's value.
    Due,
    /// The claimed value waits for the guard, even if it is forced.
    Done,
}

/// The parts of a [`CgroupState`] that the store loads.
#[derive(Default)]
pub struct StoredCgroup {
    pub window: Option<Window>,
    pub known: BySetting<KnownValues>,
    pub protected: u64,
    pub lift: Option<Lift>,
    pub approvals: Approvals,
    pub was_found_running: bool,
    pub systemd_pending: bool,
}

impl From<StoredCgroup> for CgroupState {
    fn from(stored: StoredCgroup) -> Self {
        let setting = |known| SettingState { known: Persisted::saved(known), ..Default::default() };
        Self {
            window: Persisted::saved(stored.window),
            settings: stored.known.into_iter().map(|(key, known)| (key, setting(known))).collect(),
            protected: Persisted::saved(stored.protected),
            lift: Persisted::saved(stored.lift),
            approvals: Persisted::saved(stored.approvals),
            was_found_running: Persisted::saved(stored.was_found_running),
            systemd_pending: Persisted::saved(stored.systemd_pending),
            ..Self::default()
        }
    }
}

impl CgroupState {
    /// Returns a number that grows with every change that makes an earlier reading of the files
    /// unfit to decide by.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Makes a reconcile that is under way start over.
    pub fn invalidate_readings(&mut self) {
        self.generation += 1;
    }

    pub fn window(&self) -> Option<Window> {
        *self.window
    }

    /// Changes the window. No other method does.
    pub fn change_window(&mut self, change: WindowChange, now: Time) {
        let window = Window::after(*self.window, change, now);
        // A reconcile removes a window itself, and its result must stay valid.
        if window.is_some() && window != *self.window {
            self.invalidate_readings();
        }
        self.window.set(window);
    }

    /// Whether the cgroup has a window of this kind whose time is not up.
    pub fn is_open(&self, kind: WindowKind, now: Time) -> bool {
        self.window.is_some_and(|window| window.is_open(kind, now))
    }

    /// Whether the cgroup has a window of this kind, even one that only waits for its last reconcile.
    pub fn is_in(&self, kind: WindowKind) -> bool {
        self.window.is_some_and(|window| window.kind == kind)
    }

    pub fn desired(&self) -> &DesiredSettings {
        &self.desired
    }

    pub fn needs(&self) -> &Needs {
        self.needs.as_ref().unwrap_or(Needs::NONE)
    }

    /// Whether the cgroup has been resolved since the agent started.
    pub fn is_resolved(&self) -> bool {
        self.needs.is_some()
    }

    /// Replaces what the claims need of the parent, and returns whether that changed.
    pub fn set_needs(&mut self, needs: Needs) -> bool {
        let changed = *self.needs() != needs;
        self.needs = Some(needs);
        changed
    }

    /// Returns the bytes of `memory.min` that count against the node's cap for this cgroup.
    pub fn protected(&self) -> u64 {
        *self.protected
    }

    /// Whether a pause of the node, the pod or the container covers this cgroup.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Returns the policy that asks for foreign writes to this cgroup to be denied.
    pub fn denied_by(&self) -> Option<&Arc<str>> {
        self.denied_by.as_ref()
    }

    /// Replaces that policy, and returns whether it changed.
    pub fn set_denied_by(&mut self, policy: Option<Arc<str>>) -> bool {
        std::mem::replace(&mut self.denied_by, policy) != self.denied_by
    }

    /// Replaces the desired values, and returns whether they or the pause changed.
    /// The history gives `cause` as the reason for each value that changes.
    pub fn set_desired(&mut self, desired: DesiredSettings, is_paused: bool, cause: &str) -> bool {
        let pause_changed = self.is_paused != is_paused;
        if self.desired == desired && !pause_changed {
            return false;
        }
        let cause: Arc<str> = cause.into();
        self.settings.reserve(desired.len().saturating_sub(self.settings.len()));
        for key in self.desired.keys().chain(desired.keys()) {
            let (old, new) = (self.desired.get(key), desired.get(key));
            let setting = self.settings.entry(key.clone()).or_default();
            if old != new || pause_changed {
                (setting.status, setting.is_redundant) = (State::Pending.into(), false);
            }
            if old.and_then(Desired::value) != new.and_then(Desired::value) || pause_changed {
                setting.cause = Some(Arc::clone(&cause));
            }
        }
        (self.desired, self.is_paused) = (desired, is_paused);
        self.invalidate_readings();
        self.prune();
        true
    }

    /// Returns a copy with other desired values and no history of repairs, for a dry run.
    pub fn for_preview(&self, desired: DesiredSettings, is_paused: bool) -> Self {
        let known = self.settings.iter().map(|(key, setting)| {
            let known =
                KnownValues { write_intent: None, tolerated: None, ..setting.known.clone() };
            (key.clone(), known)
        });
        let stored =
            StoredCgroup { known: known.collect(), lift: *self.lift, ..StoredCgroup::default() };
        Self { desired, is_paused, ..stored.into() }
    }

    pub fn setting(&self, key: &Key) -> Option<&SettingState> {
        self.settings.get(key)
    }

    /// Returns a setting's state, and adds an empty one if there is none.
    pub fn setting_mut(&mut self, key: &Key) -> &mut SettingState {
        self.settings.entry(key.clone()).or_default()
    }

    pub fn settings(&self) -> impl Iterator<Item = (&Key, &SettingState)> {
        self.settings.iter()
    }

    pub fn known(&self, key: &Key) -> &KnownValues {
        self.settings.get(key).map_or(KnownValues::NONE, |setting| &setting.known)
    }

    /// Changes a setting's stored values, and returns whether any differs afterwards.
    pub fn edit_known(&mut self, key: &Key, edit: impl FnOnce(&mut KnownValues)) -> bool {
        let mut known = self.known(key).clone();
        edit(&mut known);
        let changed = known != *self.known(key);
        if changed {
            self.setting_mut(key).known.set(known);
        }
        changed
    }

    /// Has a cpuset go back to its parent's, unless the runtime has asked for one. On cgroup v1 a
    /// container starts with a copy of its pod's set, which would stay narrow after the pod's claim.
    pub fn follow_parent_set(&mut self, file: File) {
        let key = Key::from(file);
        let mut managers = self.desired.get(&key).into_iter().flat_map(|desired| &desired.stack);
        if managers.all(|(manager, _)| *manager != Manager::Runtime) {
            self.edit_known(&key, |known| known.baseline = Some(key.default_value()));
        }
    }

    /// Forgets the settings that are neither desired nor still to be put back.
    pub fn prune(&mut self) {
        self.settings.retain(|key, setting| {
            let is_kept = self.desired.contains_key(key) || setting.known.baseline.is_some();
            let is_stored = *setting.known != *KnownValues::NONE || setting.known.is_unsaved();
            self.has_unsaved_removal |= !is_kept && is_stored;
            is_kept
        });
    }

    fn keys_in_any_order(&self) -> impl Iterator<Item = &Key> {
        let to_put_back = self.settings().filter(|(_, setting)| setting.known.baseline.is_some());
        self.desired.keys().chain(to_put_back.map(|(key, _)| key))
    }

    /// Whether a setting in this file is desired or still to be put back.
    pub fn manages(&self, file: File) -> bool {
        self.keys_in_any_order().any(|key| key.file == file)
    }

    /// Whether the agent manages idle or burst, which can make the kernel refuse a weight or a quota.
    pub fn can_block_updates(&self) -> bool {
        [File::CpuIdle, File::CpuBurst, File::CfsBurst].into_iter().any(|file| self.manages(file))
    }

    /// Returns the quota that gives the runtime's share of a CPU, if a claim has raised a cgroup v1
    /// quota above that.
    pub fn quota_before_raise(&self) -> Option<Value> {
        let desired = |file: File| self.desired.get(&file.into());
        let claimed = v1::bandwidth(|file| desired(file)?.value());
        let own = v1::bandwidth(|file| desired(file)?.runtime_value()).quota_per(claimed.period?);
        let is_raised = claimed.quota.is_some_and(|quota| own < quota && quota != Limit::Max);
        is_raised.then_some(Value::Limit(own))
    }

    /// Returns every setting that is desired or still to be put back, in order.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.keys_in_any_order().cloned().collect();
        keys.sort();
        keys.dedup();
        keys
    }

    /// Returns the status that users see. If this kernel lacks the file, a huge page reservation limit
    /// and a derived claim have none, because nobody asked for them by name.
    pub fn status(&self, key: &Key) -> Option<Status> {
        let status = self.setting(key).map(|setting| setting.status.clone()).unwrap_or_default();
        let is_hidden = status.state == State::Unsupported
            && (key.file.is_reservation()
                || self.desired.get(key).is_some_and(Desired::is_derived));
        (!is_hidden).then_some(status)
    }

    /// Whether a setting is only audited, and would change nothing in effect.
    pub fn is_redundant(&self, key: &Key) -> bool {
        self.setting(key).is_some_and(|one| one.is_redundant && one.status.state == State::Audit)
    }

    /// Whether a setting that is not enforced is as it should be, and so counts in no summary, metric
    /// or event. A claim on `cpu.idle` is meant to set aside the weight that the CPU request gives.
    pub fn needs_no_attention(&self, key: &Key) -> bool {
        let desired = |key: &Key| self.desired.get(key);
        let is_set_aside = matches!(key.file, File::CpuWeight | File::CpuShares)
            && self.setting(key).is_some_and(|one| one.status.state == State::Ineffective)
            && desired(&File::CpuIdle.into()).and_then(Desired::value) == Some(&Value::number(1))
            && desired(key).is_some_and(|weight| {
                weight.is_won_by(&Manager::Runtime) || weight.is_won_by(&Manager::Koordinator)
            });
        is_set_aside || self.is_redundant(key)
    }

    /// Returns when the cgroup must be reconciled again, even if nothing happens.
    pub fn next_deadline(&self) -> Option<Time> {
        let of_settings = self.settings.values().filter_map(|setting| setting.deadline);
        of_settings.chain(self.window.map(|window| window.until)).min()
    }

    /// Returns the memory limits that the last reconcile found.
    pub fn memory_limits(&self) -> Settings {
        let files =
            [File::MemoryMax, File::MemoryHigh, File::SwapMax, File::MemoryLimit, File::Memsw];
        let found = |key: Key| Some((key.clone(), self.setting(&key)?.found.clone()?));
        files.into_iter().map(Key::from).filter_map(found).collect()
    }

    /// Returns whether a stored field has changed since the last call.
    pub(super) fn take_unsaved(&mut self) -> bool {
        // Every field is named, so that a new one does not compile until it is sorted in here.
        let Self {
            window,
            settings,
            has_unsaved_removal,
            protected,
            lift,
            approvals,
            was_found_running,
            systemd_pending,
            desired: _,
            needs: _,
            is_paused: _,
            denied_by: _,
            generation: _,
            unit_ends_on_oom: _,
            drifts: _,
            last_cri_query: _,
            after_downtime: _,
        } = self;
        let mut is_unsaved = std::mem::take(has_unsaved_removal)
            | window.take_unsaved()
            | protected.take_unsaved()
            | lift.take_unsaved()
            | approvals.take_unsaved()
            | was_found_running.take_unsaved()
            | systemd_pending.take_unsaved();
        for (_, setting) in settings.iter_mut() {
            is_unsaved |= setting.known.take_unsaved();
        }
        is_unsaved
    }
}
