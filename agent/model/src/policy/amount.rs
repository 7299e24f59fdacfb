//! Amounts in policies: a quantity, `max`, or a percentage such as `80%` or `80% of request`.

use crate::setting::{Invalid, Limit, Quantity, Units};

/// An amount of bytes, items or thousandths of a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    /// A fixed amount, or no limit.
    Exactly(Limit),
    /// A percentage of another amount.
    Share {
        /// The percentage times 1000.
        thousandths_of_percent: u64,
        /// The amount that the percentage applies to.
        of: Base,
    },
}

/// The amount that a percentage applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The limit that the runtime set.
    Limit,
    /// The limit in force, whoever set it. A boost does not count.
    Max,
    /// The container's request in the Pod spec.
    Request,
    /// The minimum of a KubeDirector role.
    Role,
}

impl Amount {
    /// Parses an amount of bytes or items, such as `64Mi` or `80%`.
    pub fn of_bytes_or_count(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, |text| Limit::parse(text, Units::Kubernetes))
    }

    /// Parses an amount of CPUs, such as `500m` or `80%`.
    pub fn of_cpus(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, |text| match text {
            "max" => Ok(Limit::Max),
            _ if text.ends_with(|c: char| c.is_alphabetic() && c != 'm') => {
                Err(Invalid::new(text, "a number of CPUs such as 2 or 500m"))
            }
            _ => Ok(Limit::new(text.parse::<Quantity>()?.millis())),
        })
    }

    /// Refuses a share of the limit in force, for a setting that is that limit.
    pub(super) fn for_the_limit_itself(self) -> Result<Self, Invalid> {
        if matches!(self, Self::Share { of: Base::Max, .. }) {
            return Err(Invalid(
                "a limit cannot be a share of itself; leave out \"of max\" for a share of the runtime's limit".into(),
            ));
        }
        Ok(self)
    }

    fn parse(
        text: &str,
        exact: impl FnOnce(&str) -> Result<Limit, Invalid>,
    ) -> Result<Self, Invalid> {
        let Some((number, base)) = text.split_once('%') else {
            return exact(text.trim()).map(Self::Exactly);
        };
        let invalid = || {
            Invalid::new(
                text,
                "a percentage such as 80%, 80% of max, 80% of request or 80% of role",
            )
        };
        let of = match base.split_whitespace().collect::<Vec<_>>()[..] {
            [] | ["of", "limit"] => Base::Limit,
            ["of", "max"] => Base::Max,
            ["of", "request"] => Base::Request,
            ["of", "role"] => Base::Role,
            _ => return Err(invalid()),
        };
        let number =
            Some(number.trim()).filter(|number| number.ends_with(|c: char| c.is_ascii_digit()));
        let percent: Quantity =
            number.and_then(|number| number.parse().ok()).ok_or_else(invalid)?;
        Ok(Self::Share { thousandths_of_percent: percent.millis(), of })
    }
}

/// Parses a duration such as `100ms` into microseconds.
pub fn microseconds(text: &str) -> Result<u64, Invalid> {
    let duration = humantime::parse_duration(text.trim()).ok();
    let micros = duration.and_then(|duration| duration.as_micros().try_into().ok());
    micros.ok_or_else(|| Invalid::new(text, "a duration such as 100ms"))
}
