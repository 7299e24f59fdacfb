//! What a role's minimums do to a claim.

use super::{Amounts, Role};
use crate::setting::{
    Bandwidth, Curve, DEFAULT_PERIOD, File, IdSet, Key, Limit, Node, Quantity, Settings, State,
    Status, Value, shares_for, v1,
};

/// The floor under one cgroup.
#[derive(Clone, Copy)]
pub struct Floor<'a> {
    /// `None` while the app is still to be heard of. Nothing goes below the runtime's value then.
    pub role: Option<&'a Role>,
    pub runtime: &'a Settings,
    pub curve: Curve,
    pub node: &'a Node,
}

impl Floor<'_> {
    /// What is claimed in place of `value` and why, if that is below the floor.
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
                // The kernel rounds down to a page.
                let least = Limit::new(
                    bytes.checked_next_multiple_of(self.node.page_size).unwrap_or(u64::MAX),
                );
                let least = least.min(given.and_then(Value::limit).unwrap_or(Limit::Max));
                (
                    (value.limit() < Some(least)).then_some(Value::Limit(least)),
                    Quantity::show_bytes(bytes),
                )
            }
            (File::CpuMax | File::CpuWeight | File::CpuIdle | File::Cpus, Some(millis), _) => {
                let below = || {
                    State::Refused.because(format!(
                        "it would leave role {id} less than its minimum of {millis}m"
                    ))
                };
                (
                    self.raise_cpu(key.file, value, given, millis).ok_or_else(below)?,
                    format!("{millis}m"),
                )
            }
            _ => return Ok(None),
        };
        Ok(raised.map(|raised| {
            (raised, format!("the claim was raised, because role {id} needs at least {minimum}"))
        }))
    }

    /// `None` if no higher value can stand in for it.
    #[expect(clippy::option_option, reason = "refused, left alone or raised")]
    fn raise_cpu(
        self,
        file: File,
        value: &Value,
        given: Option<&Value>,
        millis: u64,
    ) -> Option<Option<Value>> {
        match (file, value) {
            (File::CpuMax, Value::Bandwidth(asked)) => {
                let given = given.and_then(Value::bandwidth).unwrap_or_default();
                let period = asked.period.or(given.period).unwrap_or(DEFAULT_PERIOD);
                let least = Limit::new(millis).scale(period, 1000).min(given.quota_per(period));
                Some(
                    (asked.quota < Some(least))
                        .then(|| Value::Bandwidth(Bandwidth::new(least, period))),
                )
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
                Some(is_below.then_some(Value::Shares(shares)))
            }
            (File::CpuIdle, _) => (*value == Value::number(0)).then_some(None),
            (File::Cpus, Value::Ids(ids)) => {
                let given = given.and_then(Value::ids).filter(|given| !given.is_empty());
                (ids.count() >= millis.div_ceil(1000).min(given.map_or(u64::MAX, IdSet::count)))
                    .then_some(None)
            }
            _ => Some(None),
        }
    }
}
