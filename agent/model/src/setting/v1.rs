//! Translates between the cgroup v2 names that claims use and the files of this node.

use std::borrow::Borrow;

use super::{Bandwidth, File, Key, Limit, Node, Settings, State, Status, Value, cpu::SHARES};

const THROTTLES: [File; 4] = [File::ReadBps, File::WriteBps, File::ReadIops, File::WriteIops];

/// Returns the files that store a setting on this node. The list is empty if cgroup v1 has no
/// equivalent.
pub fn files(file: File, node: &Node) -> Vec<File> {
    match file {
        _ if !node.is_v1(file) => vec![file],
        File::CpuWeight => vec![File::CpuShares],
        File::CpuMax => vec![File::CfsQuota, File::CfsPeriod],
        File::CpuBurst => vec![File::CfsBurst],
        File::MemoryMax => vec![File::MemoryLimit],
        File::SwapMax => vec![File::Memsw],
        File::HugetlbMax(size) => vec![File::HugetlbLimit(size)],
        File::HugetlbRsvdMax(size) => vec![File::HugetlbRsvdLimit(size)],
        File::IoMax => THROTTLES.to_vec(),
        File::CpuIdle
        | File::UclampMin
        | File::UclampMax
        | File::Cpus
        | File::Mems
        | File::PidsMax
        | File::RdmaMax
        | File::MiscMax => vec![file],
        _ => Vec::new(),
    }
}

/// Translates one setting to the files and values of this node. `others` supplies the memory limit,
/// because cgroup v1 limits only the sum of memory and swap.
pub fn to_v1(
    key: &Key,
    value: &Value,
    others: &Settings,
    node: &Node,
) -> Result<Vec<(Key, Value)>, Status> {
    let files = files(key.file, node);
    let values = match (files.first(), value) {
        (None, _) => return Err(State::Unsupported.because("cgroup v1 has no such file")),
        (Some(File::CpuShares), value) => vec![shares(value).map(Value::number)],
        (Some(File::CfsQuota), Value::Bandwidth(Bandwidth { quota, period })) => {
            // Keep the period in the quota's value, because systemd's rounding depends on both.
            vec![quota.map(|_| value.clone()), period.map(Value::number)]
        }
        (Some(File::Memsw), Value::Limit(swap)) => {
            let memory = others.get(&File::MemoryMax.into()).and_then(Value::limit);
            let total = memory.unwrap_or(Limit::Max).plus(*swap);
            if total == Limit::Max && *swap != Limit::Max {
                return Err(State::Unsupported
                    .because("cgroup v1 caps swap only together with a memory limit"));
            }
            vec![Some(Value::Limit(total))]
        }
        (Some(File::ReadBps), Value::Fields(limits)) => {
            limits.iter().map(|limit| Some(Value::Limit(*limit))).collect()
        }
        _ => vec![Some(value.clone())],
    };
    let pairs = files.into_iter().zip(values);
    Ok(pairs.filter_map(|(file, value)| Some((key.in_file(file), value?))).collect())
}

/// Converts a weight to cgroup v1 shares in the kernel's own proportion, where a weight of 100 is
/// 1024 shares.
pub fn shares(value: &Value) -> Option<u64> {
    match value {
        Value::Shares(shares) => Some(*shares),
        Value::Limit(Limit::At(weight)) => {
            Some(((weight * 1024 + 50) / 100).clamp(*SHARES.start(), *SHARES.end()))
        }
        _ => None,
    }
}

/// Translates the value of one of this node's files to settings. This is the reverse of [`to_v1`].
pub fn to_v2(key: &Key, found: impl Fn(File) -> Option<Value>) -> Vec<(Key, Value)> {
    let limit = |file| found(file).as_ref().and_then(Value::limit);
    let bandwidth = |quota, period| Some(Value::Bandwidth(Bandwidth { quota, period }));
    let swap = || match (limit(File::Memsw)?, limit(File::MemoryLimit)?) {
        (Limit::At(total), Limit::At(memory)) => Some(Value::number(total.saturating_sub(memory))),
        _ => Some(Value::Limit(Limit::Max)),
    };
    let own = found(key.file);
    let on_v2 = match key.file {
        File::CpuShares => {
            vec![(File::CpuWeight, limit(key.file).and_then(Limit::amount).map(Value::Shares))]
        }
        File::CfsQuota => vec![(File::CpuMax, bandwidth(limit(key.file), None))],
        File::CfsPeriod => {
            vec![(File::CpuMax, bandwidth(None, limit(key.file).and_then(Limit::amount)))]
        }
        File::CfsBurst => vec![(File::CpuBurst, own)],
        // A new memory limit leaves the sum of memory and swap unchanged, so it changes the swap
        // limit too.
        File::MemoryLimit => vec![(File::MemoryMax, own), (File::SwapMax, swap())],
        File::Memsw => vec![(File::SwapMax, swap())],
        File::HugetlbLimit(size) => vec![(File::HugetlbMax(size), own)],
        File::HugetlbRsvdLimit(size) => vec![(File::HugetlbRsvdMax(size), own)],
        file => vec![(file, own)],
    };
    on_v2.into_iter().filter_map(|(file, value)| Some((key.in_file(file), value?))).collect()
}

/// Returns the value of a setting, put together from all of this node's files that store it.
pub fn value_from_files(
    key: &Key,
    node: &Node,
    found: impl Fn(File) -> Option<Value>,
) -> Option<Value> {
    let parts =
        files(key.file, node).into_iter().flat_map(|file| to_v2(&key.in_file(file), &found));
    parts
        .filter(|(part, _)| part == key)
        .map(|(_, value)| value)
        .reduce(|whole, part| whole.or(&part))
}

/// Returns the quota and the period from `cpu.max`, or else from the files of cgroup v1.
pub fn bandwidth_on_either(value_of: impl Fn(File) -> Option<Value>) -> Bandwidth {
    value_of(File::CpuMax)
        .and_then(|value| value.bandwidth())
        .unwrap_or_else(|| bandwidth(value_of))
}

/// Combines the quota and the period, which cgroup v1 keeps in two files.
pub fn bandwidth<V: Borrow<Value>>(value_of: impl Fn(File) -> Option<V>) -> Bandwidth {
    let limit = |file| {
        let value = value_of(file)?;
        value.borrow().limit().or_else(|| value.borrow().bandwidth()?.quota)
    };
    Bandwidth {
        quota: limit(File::CfsQuota),
        period: limit(File::CfsPeriod).and_then(Limit::amount),
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Curve, Units},
        *,
    };

    fn on_v1(file: &str, text: &str, memory: Option<u64>) -> Result<Vec<String>, State> {
        let (key, value) =
            File::unified(file).unwrap().parse(text, Units::Kernel).unwrap().remove(0);
        let others = memory.map(|bytes| (File::MemoryMax.into(), Value::number(bytes)));
        let translated = to_v1(&key, &value, &others.into_iter().collect(), &Node::example_v1());
        let show = |(key, value): (Key, Value)| {
            format!("{}={}", key.file, key.print(&value, Curve::Linear))
        };
        translated.map(|pairs| pairs.into_iter().map(show).collect()).map_err(|status| status.state)
    }

    #[test]
    fn settings_become_their_v1_files() {
        assert_eq!(on_v1("cpu.weight", "200", None).unwrap(), ["cpu.shares=2048"]);
        assert_eq!(
            on_v1("cpu.max", "max 50000", None).unwrap(),
            ["cpu.cfs_quota_us=-1", "cpu.cfs_period_us=50000"]
        );
        assert_eq!(on_v1("cpu.max", "2000", None).unwrap(), ["cpu.cfs_quota_us=2000"]);
        assert_eq!(
            on_v1("memory.swap.max", "10", Some(32)).unwrap(),
            ["memory.memsw.limit_in_bytes=42"]
        );
        assert_eq!(
            on_v1("io.max", "8:0 wiops=5", None).unwrap()[3],
            "blkio.throttle.write_iops_device=8:0 5"
        );
    }

    #[test]
    fn a_quota_that_systemd_rounded_is_met_on_v1_too() {
        for (desired, found, expected) in [
            ("409600 100000", 410_000, true),
            ("409600 100000", 420_000, false),
            ("5100 10000", 6000, false),
            ("5100 1000000", 10_000, true),
        ] {
            let value = Value::Bandwidth(Bandwidth::parse(desired).unwrap());
            let (key, quota) =
                to_v1(&File::CpuMax.into(), &value, &Settings::new(), &Node::example_v1())
                    .unwrap()
                    .remove(0);
            assert_eq!(
                key.file.is_met(&quota, &Value::number(found), 4096),
                expected,
                "{desired} and {found}"
            );
        }
    }

    #[test]
    fn what_v1_cannot_express_is_unsupported() {
        assert_eq!(on_v1("memory.high", "1G", None), Err(State::Unsupported));
        assert_eq!(on_v1("memory.swap.max", "0", None), Err(State::Unsupported));
    }
}
