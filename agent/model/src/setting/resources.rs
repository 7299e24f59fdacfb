//! CRI's `LinuxContainerResources`, and the settings that it asks for.

use std::collections::BTreeMap;

use super::{Bandwidth, File, Invalid, Key, Limit, Settings, Units, Value, cpu::SHARES, quote};

/// The most unified values and huge page limits in one request. Each line of a unified value counts
/// as one.
const MAX_LISTED: usize = 256;

/// The reasons why parts of a request cannot be used, by the name of the file or key.
pub type Refusals = BTreeMap<String, String>;

/// A container's resources as the runtime passes them. 0 and "" mean "not given".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// The CFS period, in microseconds.
    pub cpu_period: i64,
    /// The CFS quota, in microseconds. -1 means no limit.
    pub cpu_quota: i64,
    /// The CPU shares, on the scale of cgroup v1.
    pub cpu_shares: i64,
    /// The memory limit, in bytes. -1 means no limit.
    pub memory: i64,
    /// The limit on memory plus swap, in bytes. -1 means no limit.
    pub memory_and_swap: i64,
    /// The `oom_score_adj` of the container's processes, which is not a cgroup setting.
    pub oom_score_adj: i64,
    /// The allowed CPUs, in list form.
    pub cpus: String,
    /// The allowed memory nodes, in list form.
    pub mems: String,
    /// Each page size, such as `2MB`, with its limit in bytes.
    pub hugepages: Vec<(String, u64)>,
    /// Values for cgroup v2 files, by file name.
    pub unified: BTreeMap<String, String>,
}

impl Resources {
    /// Returns whether the resources give no cgroup value.
    pub fn is_empty(&self) -> bool {
        *self == Self { oom_score_adj: self.oom_score_adj, ..Self::default() }
    }

    /// Converts the resources to settings, and reports the parts that are invalid.
    ///
    /// The swap limit is `memory_and_swap` minus the memory limit. `known_memory` supplies that
    /// limit if this request has none.
    pub fn settings(&self, known_memory: Option<Limit>) -> (Settings, Refusals) {
        let (mut settings, mut refusals) = (Settings::new(), Refusals::new());
        let mut add = |name: &str, parsed: Result<Vec<(Key, Value)>, Invalid>| match parsed {
            Ok(pairs) => settings.extend(pairs),
            Err(Invalid(why)) => drop(refusals.insert(name.chars().take(200).collect(), why)),
        };
        for (file, value) in [
            (File::CpuWeight, self.shares()),
            (File::CpuMax, self.bandwidth()),
            (File::MemoryMax, parse_limit(self.memory).map(|limit| limit.map(Value::Limit))),
            (File::SwapMax, self.swap(known_memory)),
            (File::Cpus, parse_ids(&self.cpus)),
            (File::Mems, parse_ids(&self.mems)),
        ] {
            add(
                &file.to_string(),
                value.map(|value| value.map(|v| (file.into(), v)).into_iter().collect()),
            );
        }
        let listed = self.hugepages.len()
            + self.unified.values().map(|text| text.lines().count().max(1)).sum::<usize>();
        if listed > MAX_LISTED {
            add(
                "unified",
                Err(Invalid(format!(
                    "it has over {MAX_LISTED} unified values and huge page limits"
                ))),
            );
            return (settings, refusals);
        }
        for (size, limit) in &self.hugepages {
            let value = Value::Limit(Limit::new(*limit));
            let pair = size.parse().map(|size| vec![(File::HugetlbMax(size).into(), value)]);
            add(&format!("hugetlb.{size}.max"), pair);
        }
        // Runtimes write these last, so they override the typed fields.
        for (name, text) in &self.unified {
            let parse = |file: File| match text.trim() {
                "" => Ok(Vec::new()),
                text => file.parse(text, Units::Kernel),
            };
            add(name, File::unified(name).and_then(parse));
        }
        (settings, refusals)
    }

    fn shares(&self) -> Result<Option<Value>, Invalid> {
        let shares = positive(self.cpu_shares, "a number of shares")?;
        // The kernel silently clamps shares to this range.
        Ok(shares.map(|shares| Value::Shares(shares.clamp(*SHARES.start(), *SHARES.end()))))
    }

    fn bandwidth(&self) -> Result<Option<Value>, Invalid> {
        let bandwidth = Bandwidth {
            quota: parse_limit(self.cpu_quota)?,
            period: positive(self.cpu_period, "a period")?,
        };
        Ok((bandwidth != Bandwidth::default()).then_some(Value::Bandwidth(bandwidth)))
    }

    fn swap(&self, known_memory: Option<Limit>) -> Result<Option<Value>, Invalid> {
        let memory = parse_limit(self.memory).unwrap_or_default().or(known_memory);
        let swap = match (parse_limit(self.memory_and_swap)?, memory) {
            (None, _) => return Ok(None),
            (Some(Limit::At(total)), Some(Limit::At(memory))) => {
                Limit::At(total.checked_sub(memory).ok_or_else(|| {
                    Invalid(format!(
                        "memory plus swap ({total}) is below the memory limit ({memory})"
                    ))
                })?)
            }
            (Some(Limit::At(total)), None) => {
                return Err(Invalid(format!("memory plus swap ({total}) needs a memory limit")));
            }
            (Some(total), _) => total,
        };
        Ok(Some(Value::Limit(swap)))
    }
}

fn positive(number: i64, what: &str) -> Result<Option<u64>, Invalid> {
    let number = u64::try_from(number).map_err(|_| Invalid::new(&number.to_string(), what))?;
    Ok((number > 0).then_some(number))
}

fn parse_limit(number: i64) -> Result<Option<Limit>, Invalid> {
    if number == -1 {
        return Ok(Some(Limit::Max));
    }
    Ok(positive(number, "a limit, or -1 for none")?.map(Limit::new))
}

fn parse_ids(text: &str) -> Result<Option<Value>, Invalid> {
    match text.parse::<super::IdSet>() {
        Ok(ids) if !ids.is_empty() => Ok(Some(Value::Ids(ids))),
        Ok(_) if text.trim().is_empty() => Ok(None),
        Ok(_) => Err(Invalid(format!("{} lists nothing", quote(text)))),
        Err(invalid) => Err(invalid),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MI: i64 = 1 << 20;

    fn swap(memory: i64, memory_and_swap: i64) -> Result<Option<Limit>, String> {
        let (settings, refusals) =
            Resources { memory, memory_and_swap, ..Resources::default() }.settings(None);
        match refusals.get("memory.swap.max") {
            Some(why) => Err(why.clone()),
            None => Ok(settings.get(&File::SwapMax.into()).and_then(Value::limit)),
        }
    }

    #[test]
    fn zero_and_empty_are_not_given() {
        assert_eq!(Resources::default().settings(None), Default::default());
    }

    #[test]
    fn swap_is_the_total_less_the_memory_limit() {
        assert_eq!(swap(64 * MI, 96 * MI), Ok(Some(Limit::At(32 << 20))));
        assert_eq!(swap(64 * MI, 64 * MI), Ok(Some(Limit::At(0))));
        assert_eq!(swap(64 * MI, -1), Ok(Some(Limit::Max)));
        assert_eq!(swap(64 * MI, 0), Ok(None));
        assert!(swap(512 * MI, 384 * MI).unwrap_err().contains("below the memory limit"));
        assert!(swap(0, 384 * MI).unwrap_err().contains("needs a memory limit"));
    }

    #[test]
    fn a_quota_of_minus_one_is_no_limit() {
        let (settings, _) = Resources { cpu_quota: -1, ..Resources::default() }.settings(None);
        assert_eq!(settings[&File::CpuMax.into()].bandwidth().unwrap().quota, Some(Limit::Max));
    }

    #[test]
    fn a_bad_part_leaves_the_others() {
        let resources = Resources {
            cpu_shares: -5,
            memory: 64 * MI,
            memory_and_swap: 96 * MI,
            cpus: "x".into(),
            hugepages: vec![("2MB".into(), 0), ("../x".into(), 1)],
            unified: [("memory.swap.max", "0"), ("cgroup.kill", "1")]
                .map(|(k, v)| (k.into(), v.into()))
                .into(),
            ..Resources::default()
        };
        let (settings, refusals) = resources.settings(None);
        let kept: Vec<_> =
            settings.iter().map(|(key, v)| format!("{key}={}", v.limit().unwrap())).collect();
        assert_eq!(kept, ["memory.max=67108864", "memory.swap.max=0", "hugetlb.2MB.max=0"]);
        let refused: Vec<_> = refusals.keys().collect();
        assert_eq!(refused, ["cgroup.kill", "cpu.weight", "cpuset.cpus", "hugetlb.../x.max"]);
    }
}
