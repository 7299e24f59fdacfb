//! The `cpuBurst` and `memoryQOS` annotations, as far as a mainline kernel has files for them.

use super::{Koordinator, intent::MemoryQos, view::quota_of};
use crate::{
    policy::{
        Rule,
        amount::{Amount, Base},
    },
    setting::{File, Limit, Settings, State, Status, Value},
};

const DEFAULT_BURST_PERCENT: u32 = 1000;

impl Koordinator<'_> {
    fn burst_percent(&self) -> Option<u64> {
        let burst = self.intent().burst.as_ref()?;
        let applies = matches!(burst.policy.as_str(), "cpuBurstOnly" | "auto")
            && !matches!(self.class(), "LSE" | "LSR" | "BE")
            && !self.is_pinned();
        applies.then(|| burst.cpu_burst_percent.unwrap_or(DEFAULT_BURST_PERCENT).into())
    }

    pub(super) fn container_burst(&self, runtime: &Settings) -> Option<(File, Rule)> {
        if quota_of(runtime) == Limit::Max {
            return None;
        }
        let percent = self.burst_percent()?;
        let share = Amount::Share { thousandths_of_percent: percent * 1000, of: Base::Limit };
        Some((File::CpuBurst, Rule::Burst(share)))
    }

    fn memory_qos(&self) -> Option<&MemoryQos> {
        self.intent().memory.as_ref().filter(|qos| qos.policy != "none")
    }

    /// Returns a container's memory request and limit.
    fn memory_of(&self, name: &str) -> Result<(u64, Option<u64>), Status> {
        if let Some(batch) = self.batch_amounts(name) {
            return Ok((batch.requests.batch_memory.unwrap_or(0), batch.limits.batch_memory));
        }
        let declared = self.subject.declared(name)?;
        Ok((declared.requests.memory.unwrap_or(0), declared.limits.memory))
    }

    pub(super) fn container_memory(&self, name: &str) -> Vec<(File, Rule)> {
        let Some(qos) = self.memory_qos() else { return Vec::new() };
        let amounts = self.memory_of(name);
        let mut rules = protection(qos, amounts.clone().map(|(request, _)| request));
        if qos.throttling_percent > 0 {
            let high = amounts.and_then(|(request, limit)| {
                let limit = limit.or(self.node.allocatable_memory).ok_or_else(|| {
                    State::Unresolved.because("the node's allocatable memory is not known")
                })?;
                let room = share(limit.saturating_sub(request), qos.throttling_percent);
                Ok(room.plus(Limit::new(request)).max(share(request, qos.min_limit_percent)))
            });
            rules.push((File::MemoryHigh, bytes(high)));
        }
        let group = qos.oom_kill_group.map(|group| Value::number(group.min(1).into()));
        rules.extend(group.map(|group| (File::OomGroup, Rule::Fixed(group))));
        rules
    }
}

fn protection(qos: &MemoryQos, request: Result<u64, Status>) -> Vec<(File, Rule)> {
    let (min, low) = (qos.min_limit_percent, qos.low_limit_percent);
    let percents =
        [(File::MemoryMin, min), (File::MemoryLow, if low > 0 { low.max(min) } else { 0 })];
    let given = percents.into_iter().filter(|(_, percent)| *percent > 0);
    let rule = move |percent| bytes(request.clone().map(|request| share(request, percent)));
    given.map(|(file, percent)| (file, rule(percent))).collect()
}

fn share(amount: u64, percent: u32) -> Limit {
    Limit::new(amount).scale(percent.min(100).into(), 100)
}

fn bytes(amount: Result<Limit, Status>) -> Rule {
    amount.map_or_else(Rule::Impossible, |amount| Rule::Amount(Amount::Exactly(amount)))
}
