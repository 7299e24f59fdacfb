//! Parses the text of a value into rules. Policies, annotations and operators all use this.

use super::{
    Rule,
    amount::{Amount, microseconds},
    spec::{Cpu, Text},
};
use crate::setting::{File, Invalid, Key, Limit, MIN_QUOTA, PERIODS, Units, Value};

type Parsed = Result<Vec<(Key, Rule)>, Invalid>;

/// Parses `FILE=VALUE` as an operator types it. CPU time may be given in CPUs or in microseconds.
pub fn typed_rules(name: &str, text: &str) -> Parsed {
    let (file, text) = (File::unified(name)?, text.trim());
    // A number of 1000 or more is in microseconds. The kernel accepts no smaller quota, and a limit
    // of that many CPUs is implausible.
    let is_microseconds = text
        .split(' ')
        .next()
        .is_some_and(|first| first.parse().is_ok_and(|number: u64| number >= MIN_QUOTA))
        || text.starts_with("max ");
    let parsed = match file {
        File::CpuMax if !is_microseconds => {
            bandwidth(&Cpu { limit: Some(Text(text.into())), ..Cpu::default() }).1
        }
        File::CpuBurst if !is_microseconds => Some(burst(text)),
        _ => None,
    };
    parsed
        .unwrap_or_else(|| rules_for(file, text, true))
        .map_err(|why| Invalid(format!("{file}: {why}")))
}

/// Parses the value of a file into rules. With `override`, a cpuset is not intersected with the
/// runtime's.
pub(super) fn rules_for(file: File, text: &str, r#override: bool) -> Parsed {
    if text.trim().is_empty() {
        return Err(Invalid("needs a value".into()));
    }
    if file.holds_bytes() || file == File::PidsMax {
        let amount = Amount::of_bytes_or_count(text)?;
        let is_the_limit = matches!(file, File::MemoryMax | File::PidsMax | File::HugetlbMax(_));
        let amount = if is_the_limit { amount.for_the_limit_itself()? } else { amount };
        return Ok(vec![(file.into(), Rule::Amount(amount))]);
    }
    let rule = |(key, value): (Key, Value)| match value {
        Value::Ids(ids) if ids.is_empty() => Err(Invalid::new(text, "a list such as 0-3,8")),
        Value::Ids(ids) => Ok((key, Rule::Ids { ids, r#override })),
        Value::Bandwidth(bandwidth) if bandwidth.quota < Some(Limit::At(MIN_QUOTA)) => {
            Err(Invalid(format!("the kernel takes no quota below {MIN_QUOTA}")))
        }
        Value::Bandwidth(bandwidth) => {
            bandwidth.period.map(check_period).transpose()?;
            Ok((key, Rule::Fixed(value)))
        }
        Value::Fields(ref limits) if file == File::IoMax => {
            limits.iter().try_for_each(|limit| check_io_limit(*limit).map(drop))?;
            Ok((key, Rule::Fixed(value)))
        }
        value => Ok((key, Rule::Fixed(value))),
    };
    file.parse(text, Units::Kubernetes)?.into_iter().map(rule).collect()
}

/// Parses a CPU limit, which cannot be 0.
pub(super) fn cpu_limit(text: &str) -> Result<Amount, Invalid> {
    match Amount::of_cpus(text)? {
        Amount::Exactly(Limit::At(0)) | Amount::Share { thousandths_of_percent: 0, .. } => {
            Err(Invalid("must be above 0; write max for no limit".into()))
        }
        limit => Ok(limit),
    }
}

/// Parses `limit` and `period` into one rule. Also returns the field that an error belongs to.
pub(super) fn bandwidth(cpu: &Cpu) -> (&'static str, Option<Parsed>) {
    let period = cpu.period.as_ref().map(|text| microseconds(&text.0).and_then(check_period));
    let limit = cpu.limit.as_ref().map(|text| cpu_limit(&text.0)?.for_the_limit_itself());
    match (limit.transpose(), period.transpose()) {
        (Ok(None), Ok(None)) => ("limit", None),
        (Ok(limit), Ok(period)) => {
            ("limit", Some(Ok(vec![(File::CpuMax.into(), Rule::Bandwidth { limit, period })])))
        }
        (Err(invalid), _) => ("limit", Some(Err(invalid))),
        (_, Err(invalid)) => ("period", Some(Err(invalid))),
    }
}

pub(super) fn check_io_limit(limit: Limit) -> Result<Limit, Invalid> {
    match limit {
        Limit::At(0 | 1) => {
            Err(Invalid("the kernel takes no limit below 2; write max for none".into()))
        }
        limit => Ok(limit),
    }
}

fn check_period(period: u64) -> Result<u64, Invalid> {
    if !PERIODS.contains(&period) {
        return Err(Invalid("a period is from 1ms to 1s".into()));
    }
    Ok(period)
}

/// Parses a CPU burst, which is either a duration or an amount of CPUs.
pub(super) fn burst(text: &str) -> Parsed {
    let rule = if text.trim_end().ends_with('s') {
        Rule::Fixed(Value::number(microseconds(text)?))
    } else {
        Rule::Burst(Amount::of_cpus(text)?)
    };
    Ok(vec![(File::CpuBurst.into(), rule)])
}
