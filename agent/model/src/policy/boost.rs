//! A policy's start-up boost.

use std::time::Duration;

use super::{
    amount::{Amount, Base, microseconds},
    parse::cpu_limit,
    rule::Rule,
    spec::{BoostFields, Until},
};
use crate::{document::Checker, setting::Invalid};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);
const MAX_TIMEOUT: Duration = Duration::from_mins(15);

/// A higher CPU limit for the start of a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Boost {
    /// The rule for `cpu.max` while the boost lasts.
    pub limit: Rule,
    /// What ends the boost.
    pub until: Until,
    /// The longest that the boost lasts.
    pub timeout: Duration,
}

impl Boost {
    pub(super) fn compile(fields: &BoostFields, checker: &mut Checker<'_>) -> Option<Self> {
        let BoostFields { cpu, until, timeout } = fields;
        let limit = checker.take("cpu", parse_limit(&cpu.0));
        let timeout = timeout.as_ref().map_or(Ok(DEFAULT_TIMEOUT), |text| parse_timeout(&text.0));
        let timeout = checker.take("timeout", timeout);
        let limit = Rule::Bandwidth { limit: Some(limit?), period: None };
        Some(Self { limit, until: *until, timeout: timeout? })
    }
}

fn parse_limit(text: &str) -> Result<Amount, Invalid> {
    match cpu_limit(text)? {
        Amount::Share { thousandths_of_percent: ..=100_000, of: Base::Limit | Base::Max } => Err(
            Invalid("must be above 100%, because it is the whole limit during the boost".into()),
        ),
        limit => Ok(limit),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, Invalid> {
    let timeout = microseconds(text).map(Duration::from_micros);
    let timeout = timeout.ok().filter(|timeout| !timeout.is_zero() && *timeout <= MAX_TIMEOUT);
    timeout.ok_or_else(|| Invalid::new(text, "a duration such as 90s, of at most 15m"))
}
