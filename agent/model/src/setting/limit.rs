//! A number that can also be "no limit".

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Invalid, Quantity};

/// An amount of bytes, microseconds or things. `Max` is above every number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    At(u64),
    Max,
}

/// Whose suffixes a text uses. `1M` is 2^20 to the kernel and 10^6 to Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Units {
    Kernel,
    Kubernetes,
}

impl Limit {
    /// From here up a number means no limit. Kubelet writes this one, and v1 shows nearly 2^63.
    pub const ENDLESS: u64 = 1 << 62;

    pub fn new(amount: u64) -> Self {
        if amount >= Self::ENDLESS { Self::Max } else { Self::At(amount) }
    }

    pub fn parse(text: &str, units: Units) -> Result<Self, Invalid> {
        if text == "max" {
            return Ok(Self::Max);
        }
        if units == Units::Kubernetes {
            return text.parse::<Quantity>()?.whole().map(Self::new);
        }
        if text == "-1" {
            return Ok(Self::Max);
        }
        let suffix = text.chars().last().and_then(|c| "KMGTPE".find(c.to_ascii_uppercase()));
        let (digits, shift) = match suffix {
            Some(index) => (&text[..text.len() - 1], 10 * (index + 1)),
            None => (text, 0),
        };
        let amount: u64 = digits.parse().map_err(|_| Invalid::new(text, "a number or max"))?;
        Ok(Self::new(amount.saturating_mul(1 << shift)))
    }

    pub fn amount(self) -> Option<u64> {
        match self {
            Self::At(amount) => Some(amount),
            Self::Max => None,
        }
    }

    /// Rounded down to whole units, as the kernel does with pages.
    pub fn floor(self, unit: u64) -> Self {
        self.amount().map_or(self, |amount| Self::At(amount - amount % unit))
    }

    /// Multiplied by a fraction, and rounded down.
    pub fn scale(self, numerator: u64, denominator: u64) -> Self {
        self.amount().map_or(self, |amount| {
            let scaled =
                u128::from(amount) * u128::from(numerator) / u128::from(denominator.max(1));
            u64::try_from(scaled).map_or(Self::Max, Self::new)
        })
    }

    /// How far this is above `other`, if it is.
    pub fn minus(self, other: Self) -> Option<Self> {
        (self > other).then(|| {
            self.amount().zip(other.amount()).map_or(Self::Max, |(high, low)| Self::At(high - low))
        })
    }

    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::At(a), Self::At(b)) => Self::new(a.saturating_add(b)),
            _ => Self::Max,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(amount) => amount.fmt(f),
            Self::Max => f.write_str("max"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_no_limit_is_max() {
        for text in ["max", "-1", "9223372036854771712", "4611686018427387904", "16E"] {
            assert_eq!(Limit::parse(text, Units::Kernel), Ok(Limit::Max), "{text}");
        }
    }

    #[test]
    fn suffixes_follow_their_owner() {
        assert_eq!(Limit::parse("1M", Units::Kernel), Ok(Limit::At(1 << 20)));
        assert_eq!(Limit::parse("1M", Units::Kubernetes), Ok(Limit::At(1_000_000)));
        assert!(Limit::parse("1Mi", Units::Kernel).is_err());
        assert!(Limit::parse("-2", Units::Kernel).is_err());
    }
}
