//! Puts the writes in an order in which the kernel accepts each one.
//!
//! The rules are those of `tg_set_cfs_bandwidth` and `sched_group_set_shares` in kernel/sched,
//! `validate_change` in kernel/cgroup/cpuset.c and `mem_cgroup_resize_max` in mm/memcontrol.c:
//! <https://github.com/torvalds/linux/tree/v6.1>.

use std::time::Duration;

use cgwarden_model::identity::ManagedId;
use cgwarden_model::setting::{
    Bandwidth, Curve, File, Key, Limit, Node, Settings, Value, systemd, v1,
};

use super::{
    context::PlanContext,
    decision::{Action, Decision},
    observed::Observed,
};
use crate::clock::Time;

/// One write to one file. Only this module can make one, so every write has been planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteStep {
    pub key: Key,
    /// The index of the directory, as in [`Observed::dirs`].
    pub dir: usize,
    pub text: String,
    /// What to write if the kernel refuses `text`.
    pub fallback: Option<String>,
    /// Whether the kernel reclaims or moves memory before the write returns.
    pub may_block: bool,
    /// What has to happen first, because the write would kill if the kernel could not reclaim enough.
    pub reclaim: Option<Reclaim>,
    planned: Planned,
}

impl WriteStep {
    /// Returns the write of a repair entry, which depends on no other.
    pub(super) fn of_entry(key: Key, text: &str) -> Self {
        let (text, planned) = (text.into(), Planned);
        Self { key, dir: 0, text, fallback: None, may_block: false, reclaim: None, planned }
    }
}

/// Brings a cgroup's usage below a limit in a way that never kills.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reclaim {
    pub limit: u64,
    /// Before Linux 5.19 that takes a lower `memory.high`. This is the value to give it back.
    pub through_high: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Planned;

/// The writes are made phase by phase, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Makes room for the later phases: leaves idle, lowers the burst, and raises what bounds them.
    Open,
    /// The first of two files that depend on each other.
    Early,
    Main,
    /// Writes to crun's child that need its parent to be written first.
    Child,
    /// Enters idle, raises the burst, and lowers the bounds again.
    Close,
    /// Writes that can block. They come late, so that they delay no other.
    Slow,
    AfterSlow,
}

/// Returns the writes for the decisions whose action is [`Action::Write`].
pub fn order(
    decisions: &[Decision],
    observed: &Observed,
    context: PlanContext<'_>,
) -> Vec<WriteStep> {
    let writes = decisions.iter().filter(|decision| decision.action == Action::Write);
    let writes: Vec<_> =
        writes.filter_map(|d| Some((&d.target.key, d.target.value.as_ref()?))).collect();
    let mut plan = Plan { steps: Vec::new(), writes: &writes, observed, context };
    for (key, value) in &writes {
        if !matches!(key.file, File::CfsQuota | File::CfsPeriod) {
            plan.add_setting(key, value);
        }
    }
    for decision in decisions.iter().filter(|decision| decision.action == Action::Write) {
        if let Some(weight) = &decision.weight_after_idle {
            plan.add_weight_after_idle(weight);
        }
        if decision.target.key.file == File::MemoryMax && !decision.target.force {
            plan.reclaim_first(decision);
        }
    }
    if plan.written(File::CfsQuota).or(plan.written(File::CfsPeriod)).is_some() {
        plan.add_v1_bandwidth();
    }
    plan.steps.sort_by_key(|(phase, _)| *phase);
    plan.steps.into_iter().map(|(_, step)| step).collect()
}

/// Makes each decision wait that has a write which may block. The engine asks for them again as soon
/// as there is room, so the deadline is only a safety net.
pub fn postpone_blocking(decisions: &mut [Decision], steps: &[WriteStep], now: Time) {
    for decision in decisions {
        if steps.iter().any(|step| step.may_block && step.key == decision.target.key) {
            decision.action = Action::Wait(now + Duration::from_secs(30));
        }
    }
}

/// Returns the writes that undo a side effect of setting a unit's properties. systemd rewrites all
/// of the unit's files then, even those for which it has no exact property.
///
/// Each write puts back a value that the file had a moment ago, and none of these files is a limit
/// on usage, so the guard has nothing to check.
pub fn undo_systemd_rewrite(
    id: &ManagedId,
    before: &Settings,
    after: &Settings,
    node: &Node,
) -> Vec<WriteStep> {
    let owns_quota = match id {
        // Kubelet may be resizing the pod at this moment.
        ManagedId::Tier(_) | ManagedId::Pod(_) => false,
        ManagedId::Container(_) => true,
    };
    let needs_undoing = |(key, value): &(&Key, &Value)| match (after.get(key), key.file) {
        (None, _) => false,
        (Some(found), _) if found == *value => false,
        // systemd rounds a quota.
        (Some(found), File::CpuMax) => owns_quota && key.file.is_met(value, found, node.page_size),
        (Some(_), File::CfsQuota) => owns_quota,
        (Some(_), file) => !systemd::has_property(file),
    };
    let step = |(key, value): (&Key, &Value)| WriteStep {
        key: key.clone(),
        dir: 0,
        text: key.print(value, Curve::default()),
        fallback: None,
        may_block: false,
        reclaim: None,
        planned: Planned,
    };
    before.iter().filter(needs_undoing).map(step).collect()
}

struct Plan<'a> {
    steps: Vec<(Phase, WriteStep)>,
    writes: &'a [(&'a Key, &'a Value)],
    observed: &'a Observed,
    context: PlanContext<'a>,
}

impl<'a> Plan<'a> {
    fn written(&self, file: File) -> Option<&'a Value> {
        self.writes.iter().find(|(key, _)| key.file == file).map(|(_, value)| *value)
    }

    fn add(&mut self, phase: Phase, key: &Key, dir: usize, value: &Value) -> &mut WriteStep {
        let text = key.print(value, self.context.curve);
        let step = WriteStep {
            key: key.clone(),
            dir,
            text,
            fallback: None,
            may_block: phase >= Phase::Slow,
            reclaim: None,
            planned: Planned,
        };
        &mut self.steps.push_mut((phase, step)).1
    }

    fn add_setting(&mut self, key: &Key, value: &Value) {
        let observed = self.observed;
        // The weight is reset by a write to cpu.idle, so it is written whatever it shows now.
        let after_idle = matches!(key.file, File::CpuWeight | File::CpuShares)
            && self.written(File::CpuIdle).is_some();
        for (dir, files) in observed.dirs.iter().enumerate() {
            let Some(found) = files.get(key).and_then(|reading| reading.value()) else { continue };
            if self.context.is_met(key, value, found) && !after_idle {
                continue;
            }
            let lowers = value.limit() < found.limit();
            let reclaims = observed
                .usage
                .get(key)
                .is_some_and(|usage| value.limit() < Some(Limit::At(usage.total)));
            let phase = match key.file {
                File::Cpus | File::Mems => {
                    self.add_set(key, dir, value, found);
                    continue;
                }
                File::CpuIdle | File::CpuBurst | File::CfsBurst if lowers => Phase::Open,
                File::Memsw if !lowers => Phase::Open,
                File::Memsw if reclaims || self.steps.iter().any(|(_, step)| step.may_block) => {
                    Phase::AfterSlow
                }
                File::CpuIdle | File::CpuBurst | File::CfsBurst | File::Memsw => Phase::Close,
                File::MemoryMax | File::MemoryHigh | File::MemoryLimit if reclaims => Phase::Slow,
                _ => Phase::Main,
            };
            if key.file == File::MemoryLimit {
                self.make_room_for_limit(dir, value, found);
            }
            self.add(phase, key, dir, &value.or(found));
        }
    }

    fn add_weight_after_idle(&mut self, weight: &Value) {
        for dir in 0..self.observed.dirs.len() {
            if let Some((file, _)) = self.observed.weight(dir) {
                // Kubelet may be about to write a new weight, so this follows at once.
                self.add(Phase::Open, &file.into(), dir, weight);
            }
        }
    }

    fn reclaim_first(&mut self, Decision { target, .. }: &Decision) {
        let limit = target.value.as_ref().and_then(|value| value.limit()?.amount());
        let (Some(limit), Some(usage)) = (limit, self.observed.usage.get(&target.key)) else {
            return;
        };
        let new_high = self.written(File::MemoryHigh);
        for (_, step) in &mut self.steps {
            if step.key == target.key && step.may_block {
                let high = new_high.or(self.observed.found_at(step.dir, File::MemoryHigh));
                let through_high = high.filter(|_| usage.reclaims_through_high).cloned();
                step.reclaim = Some(Reclaim { limit, through_high });
            }
        }
    }

    /// On v1 the limit cannot pass the sum of memory and swap, even if nobody claims that.
    fn make_room_for_limit(&mut self, dir: usize, value: &Value, found: &Value) {
        let total = self.observed.found_at(dir, File::Memsw).and_then(Value::limit);
        if let (Some(Limit::At(total)), Some(Limit::At(old)), Some(new)) =
            (total, found.limit(), value.limit())
            && new > Limit::At(total)
            && self.written(File::Memsw).is_none()
        {
            let swap = Limit::At(total.saturating_sub(old));
            self.add(Phase::Open, &File::Memsw.into(), dir, &Value::Limit(new.plus(swap)));
        }
    }

    fn add_set(&mut self, key: &Key, dir: usize, value: &Value, found: &Value) {
        let node = self.context.node;
        let (phase, online) = if key.file == File::Mems {
            (Phase::Slow, &node.mems)
        } else {
            (Phase::Main, &node.cpus)
        };
        let (Some(desired), Some(found)) = (value.ids(), found.ids()) else { return };
        let is_v1 = node.is_v1(key.file);
        let parent = self.observed.parent.get(key).and_then(|reading| reading.value()?.ids());
        let desired = if is_v1 && desired.is_empty() { parent.unwrap_or(online) } else { desired };
        let phase = if dir == 0 && self.observed.dirs.len() > 1 {
            // A child must stay inside its parent at every step: on v1, and in Linux 5.10 on v2 as well.
            self.add(Phase::Open, key, dir, &Value::Ids(desired.union(found)));
            if phase == Phase::Slow { Phase::AfterSlow } else { Phase::Close }
        } else {
            phase
        };
        // Up to 6.12 at least, a cgroup with processes cannot go back to the empty set that inherits.
        self.add(phase, key, dir, &Value::Ids(desired.clone())).fallback =
            desired.is_empty().then(|| online.to_string());
    }

    /// Quota and period are two files, and their ratio may never exceed the parent's.
    fn add_v1_bandwidth(&mut self) {
        let (quota_key, period_key) = (Key::from(File::CfsQuota), Key::from(File::CfsPeriod));
        let given = v1::bandwidth(|file| self.written(file));
        let found = |dir| v1::bandwidth(|file| self.observed.found_at(dir, file));
        let (own, child) = (found(0), found(1));
        let desired = given.or(own);
        let quota = desired.quota.map(Value::Limit);
        let period = desired.period.map(Value::number);
        let (Some(quota), Some(period)) = (quota, period) else { return };

        if child.quota.is_some() {
            // With no quota of its own the child follows its parent through any change.
            self.add(Phase::Open, &quota_key, 1, &Value::Limit(Limit::Max));
            self.add(Phase::Child, &period_key, 1, &period);
            self.add(Phase::Child, &quota_key, 1, &quota);
        }
        let quota_first = Bandwidth { period: own.period, ..desired }.rate();
        let period_first = Bandwidth { quota: own.quota, ..desired }.rate();
        let quota_leads =
            quota_first == Limit::Max || period_first != Limit::Max && quota_first <= period_first;
        if desired.quota != own.quota {
            self.add(if quota_leads { Phase::Early } else { Phase::Main }, &quota_key, 0, &quota);
        }
        if desired.period != own.period {
            self.add(if quota_leads { Phase::Main } else { Phase::Early }, &period_key, 0, &period);
        }
    }
}
