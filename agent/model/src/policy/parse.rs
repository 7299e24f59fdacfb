//! From the text of a value to rules, for policies, annotations and operators alike.

use super::{
    Rule,
    amount::{Amount, microseconds},
    spec::{Cpu, Text},
};
use crate::setting::{File, Invalid, Key, Limit, MIN_QUOTA, PERIODS, Units, Value};

type Parsed = Result<Vec<(Key, Rule)>, Invalid>;

/// The rules of `FILE=VALUE` as an operator types it, where CPU time may also be given as CPUs.
pub fn typed_rules(name: &str, text: &str) -> Parsed {
    let (file, text) = (File::unified(name)?, text.trim());
    // The kernel takes no quota below 1000, and no machine has that many CPUs to give.
    let is_kernels = text
        .split(' ')
        .next()
        .is_some_and(|first| first.parse().is_ok_and(|number: u64| number >= MIN_QUOTA))
        || text.starts_with("max ");
    let parsed = match file {
        File::CpuMax if !is_kernels => {
            bandwidth(&Cpu { limit: Some(Text(text.into())), ..Cpu::default() }).1
        }
        File::CpuBurst if !is_kernels => Some(burst(text)),
        _ => None,
    };
    parsed
        .unwrap_or_else(|| rules_for(file, text, true))
        .map_err(|why| Invalid(format!("{file}: {why}")))
}

/// The rules that a text makes for a file.
pub(super) fn rules_for(file: File, text: &str, r#override: bool) -> Parsed {
    if text.trim().is_empty() {
        return Err(Invalid("needs a value".into()));
    }
    if file.holds_bytes() || file == File::PidsMax {
        return Ok(vec![(file.into(), Rule::Amount(Amount::of_things(text)?))]);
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

/// The rule that `limit` and `period` make together, and the field to blame if there is none.
pub(super) fn bandwidth(cpu: &Cpu) -> (&'static str, Option<Parsed>) {
    let period = cpu.period.as_ref().map(|text| microseconds(&text.0).and_then(check_period));
    let limit = cpu.limit.as_ref().map(|text| match Amount::of_cpus(&text.0)? {
        Amount::Exactly(Limit::At(0)) | Amount::Share { thousandths_of_percent: 0, .. } => {
            Err(Invalid("must be above 0; write max for no limit".into()))
        }
        limit => Ok(limit),
    });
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
    PERIODS
        .contains(&period)
        .then_some(period)
        .ok_or_else(|| Invalid("a period is from 1ms to 1s".into()))
}

pub(super) fn burst(text: &str) -> Parsed {
    let rule = if text.trim_end().ends_with('s') {
        Rule::Fixed(Value::number(microseconds(text)?))
    } else {
        Rule::Burst(Amount::of_cpus(text)?)
    };
    Ok(vec![(File::CpuBurst.into(), rule)])
}
