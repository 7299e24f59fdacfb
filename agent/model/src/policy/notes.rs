//! Notes the values that are valid but almost surely slips, and those that the kernel would refuse
//! or change. What depends on a node or on a container's limits shows in the setting's state instead.

use std::collections::BTreeMap;

use super::{
    Rule,
    amount::{Amount, Base},
};
use crate::setting::{DEFAULT_PERIOD, File, Key, Limit, MIN_QUOTA, Quantity, Value};

/// A container's `memory.min` is capped at this share of its limit, because the kernel kills when
/// it has nothing left to reclaim.
pub const MAX_MEMORY_MIN_PERCENT: u64 = 75;
/// The smallest page size of any node.
const PAGE_SIZE: u64 = 4096;
/// No workload runs in less memory than this.
const LEAST_MEMORY: u64 = 1 << 20;
/// The kernel's `PID_MAX_LIMIT`.
const MOST_PIDS: u64 = 1 << 22;
/// The kernel's `max_cfs_runtime`, in microseconds.
const MOST_QUOTA: u64 = (1 << 44) - 1;
/// A limit of this many CPUs is more likely meant in thousandths.
const MOST_CPUS: u64 = 250;

/// The rules of one section of a policy.
type Section = BTreeMap<Key, Rule>;

/// Returns what is odd about one rule of a section.
pub(super) fn on_rule(key: &Key, section: &Section) -> Option<String> {
    match (key.file, section.get(key)?) {
        (File::PidsMax, Rule::Amount(Amount::Exactly(Limit::At(pids)))) => on_pids(*pids),
        (file, Rule::Amount(amount)) => {
            on_bytes(file, *amount).or_else(|| on_order_of_limits(file, *amount, section))
        }
        (File::CpuMax, rule) => on_quota(rule),
        (File::CpuBurst, rule) => on_burst(rule, section),
        (File::CpuWeight, _) => {
            let is_idle =
                section.get(&File::CpuIdle.into()) == Some(&Rule::Fixed(Value::number(1)));
            is_idle.then(|| "the kernel refuses a weight while the cgroup is idle".into())
        }
        (File::IoMax, Rule::Fixed(value)) => on_io(value),
        (File::IoBfqWeight, Rule::Fixed(weight)) if weight.limit() > Some(Limit::At(1000)) => {
            Some("the kernel refuses a BFQ weight above 1000".into())
        }
        _ => None,
    }
}

/// Returns what is odd about the limits of one device in `io.max`.
pub(super) fn on_io(limits: &Value) -> Option<String> {
    let Value::Fields(limits) = limits else { return None };
    let (bytes, operations) = limits.split_at(2);
    if let Some(slow) = bytes.iter().find(|limit| **limit < Limit::At(PAGE_SIZE)) {
        return Some(format!(
            "{slow} bytes a second is almost surely a slip; did you mean {slow}Mi?"
        ));
    }
    let most = u64::from(u32::MAX);
    let is_unlimited = operations.iter().any(|limit| limit.amount() >= Some(most));
    is_unlimited
        .then(|| format!("the kernel takes {most} or more operations a second for no limit"))
}

fn on_pids(pids: u64) -> Option<String> {
    if pids == 0 {
        return Some(
            "0 is almost surely a slip, since it allows no process; write max for no limit".into(),
        );
    }
    (pids > MOST_PIDS)
        .then(|| format!("the kernel refuses more than {MOST_PIDS}; write max for no limit"))
}

fn on_bytes(file: File, amount: Amount) -> Option<String> {
    let granule = file.granule(PAGE_SIZE)?;
    let is_limit = matches!(file, File::MemoryMax | File::MemoryHigh);
    match amount {
        Amount::Share { thousandths_of_percent: share, .. } if is_limit && share < 1000 => {
            Some("less than 1% is almost surely a slip".into())
        }
        Amount::Exactly(Limit::At(bytes)) if is_limit && bytes < LEAST_MEMORY => Some(format!(
            "a limit of {bytes} bytes is almost surely a slip; a number without a suffix such as Mi is in bytes, and max means no limit"
        )),
        Amount::Exactly(Limit::At(bytes)) if bytes % granule != 0 => Some(format!(
            "a kernel with {1} pages rounds {bytes} bytes down to {0}",
            bytes - bytes % granule,
            Quantity::show_bytes(granule)
        )),
        _ => None,
    }
}

/// Compares a protection or a throttling limit with the `memory.max` of the same section, or else
/// with the runtime's.
fn on_order_of_limits(file: File, amount: Amount, section: &Section) -> Option<String> {
    let whole_limit = Amount::Share { thousandths_of_percent: 100_000, of: Base::Limit };
    let max = match section.get(&File::MemoryMax.into()) {
        Some(Rule::Amount(max)) => *max,
        _ => whole_limit,
    };
    let (own, max) = match (amount, max) {
        (Amount::Share { thousandths_of_percent: own, of: Base::Max }, _) => (own, 100_000),
        (Amount::Exactly(own), Amount::Exactly(max)) => (own.amount()?, max.amount()?),
        (
            Amount::Share { thousandths_of_percent: own, of },
            Amount::Share { thousandths_of_percent: max, of: same },
        ) if of == same => (own, max),
        _ => return None,
    };
    match file {
        File::MemoryHigh if own >= max => {
            Some("has no effect, since it is not below memory.max".into())
        }
        File::MemoryMin if Limit::At(own) > Limit::At(max).scale(MAX_MEMORY_MIN_PERCENT, 100) => {
            Some(format!(
                "is capped at {MAX_MEMORY_MIN_PERCENT}% of the limit, and memory.low gets the rest"
            ))
        }
        _ => None,
    }
}

/// Returns the microseconds of CPU time in each period that a rule allows, if they are fixed.
fn quota(rule: &Rule) -> Option<Limit> {
    match rule {
        Rule::Bandwidth { limit: Some(Amount::Exactly(millis)), period } => {
            Some(millis.scale(period.unwrap_or(DEFAULT_PERIOD), 1000))
        }
        Rule::Fixed(Value::Bandwidth(bandwidth)) => bandwidth.quota,
        _ => None,
    }
}

fn on_quota(rule: &Rule) -> Option<String> {
    match (rule, quota(rule)?.amount()?) {
        (_, quota @ ..MIN_QUOTA) => Some(format!(
            "{quota}us in each period is almost surely a slip, and is raised to the kernel's least quota of 1ms"
        )),
        (_, quota) if quota > MOST_QUOTA => {
            Some("the kernel refuses a quota this large; write max for no limit".into())
        }
        (Rule::Bandwidth { limit: Some(Amount::Exactly(Limit::At(millis))), .. }, _)
            if *millis >= MOST_CPUS * 1000 =>
        {
            let cpus = millis / 1000;
            Some(format!("{cpus} CPUs is almost surely a slip; did you mean {cpus}m?"))
        }
        _ => None,
    }
}

fn on_burst(burst: &Rule, section: &Section) -> Option<String> {
    let limit = section.get(&File::CpuMax.into());
    let is_above_quota = match (burst, limit) {
        (
            Rule::Fixed(Value::Limit(Limit::At(0))) | Rule::Burst(Amount::Exactly(Limit::At(0))),
            _,
        ) => false,
        (_, Some(limit)) if quota(limit) == Some(Limit::Max) => {
            return Some("has no effect without a CPU limit".into());
        }
        (Rule::Fixed(burst), Some(limit)) => {
            quota(limit).is_some_and(|quota| burst.limit() > Some(quota))
        }
        (
            Rule::Burst(Amount::Exactly(burst)),
            Some(Rule::Bandwidth { limit: Some(Amount::Exactly(limit)), .. }),
        ) => burst > limit,
        (Rule::Burst(Amount::Share { thousandths_of_percent: share, of: Base::Limit }), None)
        | (Rule::Burst(Amount::Share { thousandths_of_percent: share, of: Base::Max }), _) => {
            *share > 100_000
        }
        _ => false,
    };
    is_above_quota.then(|| "the kernel refuses a burst above the quota, so it is clamped".into())
}

#[cfg(test)]
mod tests {
    use crate::policy::{Kind, Object};

    fn notes(section: &str) -> Vec<String> {
        Object::example(Kind::Policy, "p", &format!("container: {{{section}}}")).unwrap().1
    }

    #[test]
    fn slips_and_values_that_the_kernel_refuses_or_changes_are_noted() {
        for (section, field, text) in [
            ("memory: {max: '0.5'}", "memory.max", "almost surely a slip"),
            ("memory: {max: 100}", "memory.max", "almost surely a slip"),
            ("memory: {high: 0.8%}", "memory.high", "almost surely a slip"),
            ("memory: {max: 1G}", "memory.max", "down to 999997440"),
            ("memory: {max: 1288490188800m}", "memory.max", "1288490189 bytes down to 1288486912"),
            ("memory: {high: 2Gi, max: 1Gi}", "memory.high", "no effect"),
            ("memory: {high: 120%}", "memory.high", "no effect"),
            ("memory: {min: 100%}", "memory.min", "capped at 75%"),
            ("hugetlb: {2MB: 3Mi}", "hugetlb.2MB", "down to 2097152"),
            ("unified: {pids.max: 0}", "unified.pids.max", "almost surely a slip"),
            ("unified: {pids.max: 5000000}", "unified.pids.max", "refuses"),
            ("unified: {io.bfq.weight: 2000}", "unified.io.bfq.weight", "refuses"),
            ("oomScoreAdj: -1000", "oomScoreAdj", "hangs"),
            ("cpu: {limit: 1m}", "cpu.limit", "almost surely a slip"),
            ("cpu: {limit: 500}", "cpu.limit", "did you mean 500m"),
            ("cpu: {limit: 1, burst: 200ms}", "cpu.burst", "clamped"),
            ("cpu: {burst: 150%}", "cpu.burst", "clamped"),
            ("cpu: {limit: max, burst: 1}", "cpu.burst", "no effect"),
            ("cpu: {idle: true, weight: 5}", "cpu.weight", "refuses"),
            ("io: [{device: /, rbps: 100}]", "io[0]", "did you mean 100Mi"),
        ] {
            let notes = notes(section);
            let is_it = |note: &String| {
                note.starts_with(&format!("spec.container.{field}: ")) && note.contains(text)
            };
            assert!(notes.len() == 1 && is_it(&notes[0]), "{section}: {notes:?}");
        }
    }

    #[test]
    fn usual_values_are_not() {
        let section = "cpu: {weight: 200, limit: 1500m, burst: 50%}, hugetlb: {2MB: 0},
            memory: {min: 0, low: 100% of request, high: 80%, max: 1Gi, swap: 0}, unified: {pids.max: 512}";
        assert_eq!(notes(section), [] as [&str; 0]);
    }
}
