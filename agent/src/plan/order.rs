//! Writes, in an order in which the kernel takes each one.
//!
//! The rules are those of `tg_set_cfs_bandwidth` and `sched_group_set_shares` in kernel/sched,
//! `validate_change` in kernel/cgroup/cpuset.c and `mem_cgroup_resize_max` in mm/memcontrol.c:
//! <https://github.com/torvalds/linux/tree/v6.1>.

use cgwarden_model::setting::{Bandwidth, File, Key, Limit, Value, v1};

use super::{Action, Decision, Pass, Survey};

/// One write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub key: Key,
    /// An index into [`Survey::levels`].
    pub level: usize,
    pub text: String,
    /// What to write if the kernel refuses `text`.
    pub fallback: Option<String>,
    /// Whether the kernel reclaims or moves memory before the write returns.
    pub may_block: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// Makes room: leaves idle, lowers the burst, lifts what bounds the next phases.
    Open,
    /// The first of two files that depend on each other.
    Early,
    Main,
    /// crun's child, where its parent has to be done first.
    Child,
    /// Takes the room away again.
    Close,
    /// Comes after all else, so that it holds nothing up.
    Slow,
    AfterSlow,
}

pub fn order(decisions: &[Decision], survey: &Survey, pass: Pass<'_>) -> Vec<Step> {
    let writes = decisions.iter().filter(|decision| decision.action == Action::Write);
    let writes: Vec<_> =
        writes.filter_map(|d| Some((&d.target.key, d.target.value.as_ref()?))).collect();
    let mut plan = Plan { steps: Vec::new(), writes: &writes, survey, pass };
    for (key, value) in &writes {
        if !matches!(key.file, File::CfsQuota | File::CfsPeriod) {
            plan.add_setting(key, value);
        }
    }
    if plan.written(File::CfsQuota).or(plan.written(File::CfsPeriod)).is_some() {
        plan.add_v1_bandwidth();
    }
    plan.steps.sort_by_key(|(phase, _)| *phase);
    plan.steps.into_iter().map(|(_, step)| step).collect()
}

struct Plan<'a> {
    steps: Vec<(Phase, Step)>,
    writes: &'a [(&'a Key, &'a Value)],
    survey: &'a Survey,
    pass: Pass<'a>,
}

impl<'a> Plan<'a> {
    fn written(&self, file: File) -> Option<&'a Value> {
        self.writes.iter().find(|(key, _)| key.file == file).map(|(_, value)| *value)
    }

    fn add(&mut self, phase: Phase, key: &Key, level: usize, value: &Value) -> &mut Step {
        let text = key.print(value, self.pass.curve);
        let step =
            Step { key: key.clone(), level, text, fallback: None, may_block: phase >= Phase::Slow };
        &mut self.steps.push_mut((phase, step)).1
    }

    fn add_setting(&mut self, key: &Key, value: &Value) {
        let survey = self.survey;
        // The weight is reset by a write to cpu.idle, so it is written whatever it shows now.
        let after_idle = matches!(key.file, File::CpuWeight | File::CpuShares)
            && self.written(File::CpuIdle).is_some();
        for (level, files) in survey.levels.iter().enumerate() {
            let Some(found) = files.get(key).and_then(|reading| reading.value()) else { continue };
            if self.pass.is_met(key, value, found) && !after_idle {
                continue;
            }
            let lowers = value.limit() < found.limit();
            let reclaims = survey
                .usage
                .get(key)
                .is_some_and(|usage| value.limit() < Some(Limit::At(usage.total)));
            let phase = match key.file {
                File::Cpus | File::Mems => {
                    self.add_set(key, level, value, found);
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
                self.make_room_for_limit(level, value, found);
            }
            self.add(phase, key, level, &value.or(found));
        }
    }

    /// On v1 the limit cannot pass the sum of memory and swap, even if nobody claims that.
    fn make_room_for_limit(&mut self, level: usize, value: &Value, found: &Value) {
        let total = self.survey.found_at(level, File::Memsw).and_then(Value::limit);
        if let (Some(Limit::At(total)), Some(Limit::At(old)), Some(new)) =
            (total, found.limit(), value.limit())
            && new > Limit::At(total)
            && self.written(File::Memsw).is_none()
        {
            let swap = Limit::At(total.saturating_sub(old));
            self.add(Phase::Open, &File::Memsw.into(), level, &Value::Limit(new.plus(swap)));
        }
    }

    fn add_set(&mut self, key: &Key, level: usize, value: &Value, found: &Value) {
        let node = &self.pass.world.node;
        let (phase, online) = if key.file == File::Mems {
            (Phase::Slow, &node.mems)
        } else {
            (Phase::Main, &node.cpus)
        };
        let (Some(wanted), Some(found)) = (value.ids(), found.ids()) else { return };
        let is_v1 = node.is_v1(key.file);
        let parent = self.survey.parent.get(key).and_then(|reading| reading.value()?.ids());
        let wanted = if is_v1 && wanted.is_empty() { parent.unwrap_or(online) } else { wanted };
        let phase = if level == 0 && self.survey.levels.len() > 1 {
            // A child must stay inside its parent at every step: on v1, and in Linux 5.10 on v2 as well.
            self.add(Phase::Open, key, level, &Value::Ids(wanted.union(found)));
            if phase == Phase::Slow { Phase::AfterSlow } else { Phase::Close }
        } else {
            phase
        };
        // Up to 6.12 at least, a cgroup with processes cannot go back to the empty set that inherits.
        self.add(phase, key, level, &Value::Ids(wanted.clone())).fallback =
            wanted.is_empty().then(|| online.to_string());
    }

    /// Quota and period are two files, and their ratio may never exceed the parent's.
    fn add_v1_bandwidth(&mut self) {
        let (quota_key, period_key) = (Key::from(File::CfsQuota), Key::from(File::CfsPeriod));
        let given = v1::bandwidth(|file| self.written(file));
        let found = |level| v1::bandwidth(|file| self.survey.found_at(level, file));
        let (own, child) = (found(0), found(1));
        let wanted = given.or(own);
        let quota = wanted.quota.map(Value::Limit);
        let period = wanted.period.map(Value::number);
        let (Some(quota), Some(period)) = (quota, period) else { return };

        if child.quota.is_some() {
            // With no quota of its own the child follows its parent through any change.
            self.add(Phase::Open, &quota_key, 1, &Value::Limit(Limit::Max));
            self.add(Phase::Child, &period_key, 1, &period);
            self.add(Phase::Child, &quota_key, 1, &quota);
        }
        let quota_first = Bandwidth { period: own.period, ..wanted }.rate();
        let period_first = Bandwidth { quota: own.quota, ..wanted }.rate();
        let quota_leads =
            quota_first == Limit::Max || period_first != Limit::Max && quota_first <= period_first;
        if wanted.quota != own.quota {
            self.add(if quota_leads { Phase::Early } else { Phase::Main }, &quota_key, 0, &quota);
        }
        if wanted.period != own.period {
            self.add(if quota_leads { Phase::Main } else { Phase::Early }, &period_key, 0, &period);
        }
    }
}
