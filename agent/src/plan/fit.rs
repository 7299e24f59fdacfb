//! Adjusts a target to what the cgroup's files hold, which no claim can know.

use cgwarden_model::{
    policy::Manager,
    setting::{File, Limit, Value},
};

use super::{case::Case, decision::Resizer, target::Target};
use crate::ledger::Lift;

impl Case<'_> {
    /// Returns another target if this one cannot be written as it is.
    pub(super) fn fitted_target(&self) -> Option<Target> {
        match self.target.key.file {
            File::CpuBurst | File::CfsBurst => self.burst_within_quota(),
            File::MemoryMin | File::MemoryLow => self.protection_above_baseline(),
            File::MemoryHigh => self.lifted_high(),
            _ => None,
        }
    }

    /// The kernel refuses a burst above the quota, and kubelet can lower a pod's at any time.
    fn burst_within_quota(&self) -> Option<Target> {
        let burst = self.target.value.as_ref()?.limit()?;
        let quota = self.coming(File::CpuMax).or_else(|| self.coming(File::CfsQuota))?;
        let is_derived = self.target.manager == Some(Manager::Derived);
        let is_boosted = matches!(self.resizer, Resizer::Runtime(_))
            && [File::CpuMax, File::CfsQuota].into_iter().any(|file| {
                self.cgroup
                    .desired()
                    .get(&file.into())
                    .is_some_and(|one| one.is_won_by(&Manager::Boost))
            });
        let (value, shortfall) = match quota.limit().or_else(|| quota.bandwidth()?.quota)? {
            Limit::Max if is_derived => (Limit::At(0), None),
            Limit::Max if burst > Limit::At(0) && !is_boosted => {
                (burst, Some("there is no CPU limit to burst above".into()))
            }
            quota if burst > quota && is_derived => (quota, None),
            quota if burst > quota => {
                (quota, Some(format!("{burst} was clamped to the quota, {quota}")))
            }
            _ => return None,
        };
        Some(Target { value: Some(Value::Limit(value)), shortfall, ..self.target.clone() })
    }

    /// A derived protection never goes below what kubelet or the administrator has set.
    fn protection_above_baseline(&self) -> Option<Target> {
        let Target { key, value, manager, .. } = self.target;
        let baseline = self.setting.known.baseline.as_ref().or_else(|| self.observed.found(key))?;
        let is_lower =
            *manager == Some(Manager::Derived) && value.as_ref()?.limit() < baseline.limit();
        is_lower.then(|| Target { value: Some(baseline.clone()), ..self.target.clone() })
    }

    /// After a stall `memory.high` gets the runtime's value once. The guard then holds the claimed
    /// one back for as long as the usage is too high for it.
    fn lifted_high(&self) -> Option<Target> {
        if *self.cgroup.lift != Some(Lift::Due) || self.target.releases {
            return None;
        }
        let key = &self.target.key;
        let of_runtime = self.cgroup.desired().get(key)?.runtime_value();
        let value = of_runtime.or(self.setting.known.baseline.as_ref()).cloned();
        let value = value.unwrap_or_else(|| key.default_value());
        let is_higher = value.limit() > self.target.value.as_ref()?.limit();
        is_higher.then(|| Target { value: Some(value), lifts: true, ..self.target.clone() })
    }
}
