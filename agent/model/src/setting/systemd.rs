//! The properties of a systemd unit that stand for cgroup files.
//!
//! Whenever any property of a unit is set, systemd writes all of these files from its own
//! properties: `cgroup_context_apply` in <https://github.com/systemd/systemd/blob/v257/src/core/cgroup.c>.

use std::collections::BTreeMap;

use super::{Bandwidth, DEFAULT_PERIOD, File, Key, Limit, Node, Settings, Value, v1};

/// The number that systemd uses both for "infinity" and for "not set".
const INFINITY: u64 = u64::MAX;

/// The files that correspond to exactly one property each.
const SIMPLE_PROPERTIES: [(File, &str); 11] = [
    (File::CpuWeight, "CPUWeight"),
    (File::CpuShares, "CPUShares"),
    (File::Cpus, "AllowedCPUs"),
    (File::Mems, "AllowedMemoryNodes"),
    (File::MemoryMin, "MemoryMin"),
    (File::MemoryLow, "MemoryLow"),
    (File::MemoryHigh, "MemoryHigh"),
    (File::MemoryMax, "MemoryMax"),
    (File::SwapMax, "MemorySwapMax"),
    (File::MemoryLimit, "MemoryLimit"),
    (File::PidsMax, "TasksMax"),
];

/// The value of a property.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Property {
    /// An amount or a weight.
    Number(u64),
    /// A set of CPUs or memory nodes. See [`super::IdSet::mask`].
    Mask(Vec<u8>),
}

/// Returns whether the agent keeps a systemd property in sync with this file.
pub fn has_property(file: File) -> bool {
    matches!(file, File::CpuMax | File::CfsQuota | File::CfsPeriod)
        || SIMPLE_PROPERTIES.iter().any(|(known, _)| *known == file)
}

/// Returns the settings that systemd rewrites on this node whenever a property changes.
pub fn rewritten(node: &Node) -> Vec<Key> {
    let sets = [File::Cpus, File::Mems].into_iter().filter(|file| !node.is_v1(*file));
    let others = [
        File::CpuIdle,
        File::CpuWeight,
        File::CpuMax,
        File::MemoryMin,
        File::MemoryLow,
        File::MemoryHigh,
        File::MemoryMax,
        File::ZswapMax,
        File::ZswapWriteback,
        File::OomGroup,
        File::PidsMax,
    ];
    let swap = Some(File::SwapMax).filter(|file| !node.is_v1(*file));
    let files = others.into_iter().flat_map(|file| v1::files(file, node)).chain(sets).chain(swap);
    files.map(Key::from).chain([Key::with_line(File::IoWeight, "default")]).collect()
}

/// Returns the properties to set so that systemd's next rewrite leaves `files` unchanged.
///
/// `current` has the unit's present properties. A property that is missing from it is unknown to
/// this version of systemd, and is skipped.
pub fn changes(
    files: &Settings,
    current: &BTreeMap<String, Property>,
    page_size: u64,
) -> Vec<(&'static str, Property)> {
    let get = |file: File| files.get(&file.into());
    let is_idle = get(File::CpuIdle) == Some(&Value::number(1));
    let plain = SIMPLE_PROPERTIES.into_iter().filter_map(|(file, name)| {
        let is_weight = matches!(file, File::CpuWeight | File::CpuShares);
        if is_weight && is_idle {
            return None;
        }
        match (get(file)?, current.get(name)?) {
            (Value::Ids(ids), Property::Mask(mask)) => {
                let used = mask.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                (mask[..used] != *ids.mask()).then(|| (name, Property::Mask(ids.mask().into())))
            }
            (value @ Value::Limit(limit), Property::Number(number)) => {
                let written = match *number {
                    INFINITY if is_weight => Key::from(file).default_value(),
                    number => Value::Limit(Limit::new(number)),
                };
                // systemd accepts 0 only for memory protection and swap.
                let least =
                    u64::from(!matches!(file, File::MemoryMin | File::MemoryLow | File::SwapMax));
                let number = limit.amount().unwrap_or(INFINITY).max(least);
                (!file.is_met(&written, value, page_size))
                    .then_some((name, Property::Number(number)))
            }
            _ => None,
        }
    });
    let on_v1 =
        || Some(super::v1::bandwidth(get)).filter(|given| given.quota.and(given.period).is_some());
    let bandwidth = get(File::CpuMax).and_then(Value::bandwidth).or_else(on_v1);
    plain.chain(bandwidth.into_iter().flat_map(|given| bandwidth_changes(given, current))).collect()
}

/// Returns the quota and period properties that differ. The rate is rounded up to a whole percent,
/// because systemd persists no more precision and a finer rate would shrink at a reload.
fn bandwidth_changes(
    bandwidth: Bandwidth,
    current: &BTreeMap<String, Property>,
) -> impl Iterator<Item = (&'static str, Property)> {
    let rate = bandwidth.rate().amount().map_or(INFINITY, |rate| rate.next_multiple_of(10_000));
    let period = bandwidth.period.unwrap_or(DEFAULT_PERIOD);
    let unset_period = if period == DEFAULT_PERIOD { INFINITY } else { period };
    let desired =
        [("CPUQuotaPerSecUSec", rate, rate), ("CPUQuotaPeriodUSec", period, unset_period)];
    let differs = |(name, number, same): &(&str, u64, u64)| match current.get(*name) {
        Some(Property::Number(current)) => current != number && current != same,
        _ => false,
    };
    desired.into_iter().filter(differs).map(|(name, number, _)| (name, Property::Number(number)))
}

#[cfg(test)]
mod tests {
    use super::{Property::*, *};

    fn change(file: File, text: &str, name: &str, current: Property) -> Option<Property> {
        let files = Settings::from_iter([(file.into(), Key::from(file).read(text).unwrap())]);
        changes(&files, &[(name.to_owned(), current)].into(), 4096).pop().map(|(_, value)| value)
    }

    #[test]
    fn only_a_property_that_would_change_its_file_is_set() {
        for (file, text, name, current, expected) in [
            (File::MemoryMax, "19996672", "MemoryMax", 20_000_001, None),
            (File::MemoryMax, "max", "MemoryMax", 4096, Some(INFINITY)),
            (File::SwapMax, "0", "MemorySwapMax", INFINITY, Some(0)),
            (File::MemoryHigh, "0", "MemoryHigh", INFINITY, Some(1)),
            (File::CpuWeight, "100", "CPUWeight", INFINITY, None),
            (File::CpuMax, "166667 100000", "CPUQuotaPerSecUSec", 2_000_000, Some(1_670_000)),
            (File::CpuMax, "max 100000", "CPUQuotaPeriodUSec", INFINITY, None),
            (File::CpuMax, "5000 10000", "CPUQuotaPeriodUSec", INFINITY, Some(10_000)),
        ] {
            assert_eq!(
                change(file, text, name, Number(current)),
                expected.map(Number),
                "{file} {text}"
            );
        }
    }

    #[test]
    fn a_mask_has_its_lowest_byte_first() {
        let cpus =
            |text, current: &[u8]| change(File::Cpus, text, "AllowedCPUs", Mask(current.into()));
        assert_eq!(cpus("1,9,16", &[]), Some(Mask(vec![0b10, 0b10, 0b1])));
        assert_eq!(cpus("1,9", &[2, 2, 0, 0, 0, 0, 0, 0]), None);
    }
}
