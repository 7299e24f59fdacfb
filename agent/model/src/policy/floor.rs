//! Raises or refuses claims that are below the minimums of a KubeDirector role.

use super::{Amounts, Role};
use crate::setting::{
    Bandwidth, Curve, DEFAULT_PERIOD, File, IdSet, Key, Limit, Node, Quantity, Settings, State,
    Status, Value, shares_for, v1,
};

/// The minimum resources of one cgroup.
#[derive(Clone, Copy)]
pub struct Floor<'a> {
    /// The pod's role. It is `None` until the app has been read, and until then claims on the files
    /// that a floor covers are unresolved.
    pub role: Option<&'a Role>,
    /// The runtime's claims. The floor is never higher than these.
    pub runtime: &'a Settings,
    /// The formula with which the runtime converts shares to a weight.
    pub curve: Curve,
    /// The node that the cgroup is on.
    pub node: &'a Node,
}

/// How a CPU setting compares with the floor.
enum CpuCheck {
    /// The value is at or above the floor.
    Sufficient,
    /// The value is too low, and this one replaces it.
    Raised(Value),
    /// The value is too low, and no higher value can replace it.
    Refused,
}

impl Floor<'_> {
    /// Checks a claimed value against the floor. Returns `None` if the value is high enough, or
    /// else a higher value with a note. Fails if the value is too low and cannot be raised.
    pub fn raise(self, key: &Key, value: &Value) -> Result<Option<(Value, String)>, Status> {
        let Some(Role { id, minimums: Amounts { cpu, memory, .. }, .. }) = self.role else {
            let is_bounded = matches!(
                key.file,
                File::MemoryMax
                    | File::MemoryHigh
                    | File::CpuMax
                    | File::CpuWeight
                    | File::CpuIdle
                    | File::Cpus
            );
            return if is_bounded {
                Err(State::Unresolved.because("the pod's KubeDirectorApp has not been read yet"))
            } else {
                Ok(None)
            };
        };
        let given = self.runtime.get(key);
        let (raised, minimum) = match (key.file, *cpu, *memory) {
            (File::MemoryMax | File::MemoryHigh, _, Some(bytes)) => {
                // Round up, because the kernel rounds a limit down to a whole page.
                let least = Limit::new(
                    bytes.checked_next_multiple_of(self.node.page_size).unwrap_or(u64::MAX),
                );
                let least = least.min(given.and_then(Value::limit).unwrap_or(Limit::Max));
                if value.limit() >= Some(least) {
                    return Ok(None);
                }
                (Value::Limit(least), Quantity::show_bytes(bytes))
            }
            (File::CpuMax | File::CpuWeight | File::CpuIdle | File::Cpus, Some(millis), _) => {
                match self.check_cpu(key.file, value, given, millis) {
                    CpuCheck::Sufficient => return Ok(None),
                    CpuCheck::Raised(raised) => (raised, format!("{millis}m")),
                    CpuCheck::Refused => {
                        return Err(State::Refused.because(format!(
                            "it would leave role {id} less than its minimum of {millis}m"
                        )));
                    }
                }
            }
            _ => return Ok(None),
        };
        let note = format!("the claim was raised, because role {id} needs at least {minimum}");
        Ok(Some((raised, note)))
    }

    /// Compares a CPU setting with a minimum of `millis`, or with the runtime's value if that is lower.
    fn check_cpu(self, file: File, value: &Value, given: Option<&Value>, millis: u64) -> CpuCheck {
        match (file, value) {
            (File::CpuMax, Value::Bandwidth(asked)) => {
                let given = given.and_then(Value::bandwidth).unwrap_or_default();
                let period = asked.period.or(given.period).unwrap_or(DEFAULT_PERIOD);
                let least = Limit::new(millis).scale(period, 1000).min(given.quota_per(period));
                if asked.quota < Some(least) {
                    CpuCheck::Raised(Value::Bandwidth(Bandwidth::new(least, period)))
                } else {
                    CpuCheck::Sufficient
                }
            }
            (File::CpuWeight, Value::Limit(weight)) => {
                let shares = match given {
                    Some(Value::Shares(given)) => shares_for(millis).min(*given),
                    _ => shares_for(millis),
                };
                let is_below = if self.node.is_v1(file) {
                    v1::shares(value) < Some(shares)
                } else {
                    *weight < Limit::At(self.curve.weight(shares))
                };
                if is_below {
                    CpuCheck::Raised(Value::Shares(shares))
                } else {
                    CpuCheck::Sufficient
                }
            }
            (File::CpuIdle, _) if *value != Value::number(0) => CpuCheck::Refused,
            (File::Cpus, Value::Ids(ids)) => {
                let given = given.and_then(Value::ids).filter(|given| !given.is_empty());
                let least = millis.div_ceil(1000).min(given.map_or(u64::MAX, IdSet::count));
                if ids.count() < least { CpuCheck::Refused } else { CpuCheck::Sufficient }
            }
            _ => CpuCheck::Sufficient,
        }
    }
}
