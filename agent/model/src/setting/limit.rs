//! A number that can also be "no limit".

use std::fmt;

use super::{Invalid, Quantity};

/// A number of bytes, microseconds or items, or no limit. `Max` compares above every number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    /// A finite limit.
    At(u64),
    /// No limit.
    Max,
}

/// The convention for a number's suffix. `1M` is 2^20 to the kernel and 10^6 to Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Units {
    /// `K`, `M`, `G` and so on are powers of 1024, and `-1` means no limit.
    Kernel,
    /// The number is a Kubernetes quantity, such as `64Mi`.
    Kubernetes,
}

impl Limit {
    /// The smallest number that means no limit. Kubelet writes this number, and cgroup v1 shows one
    /// close to 2^63.
    pub const ENDLESS: u64 = 1 << 62;

    /// Creates a limit. An amount of [`Self::ENDLESS`] or more becomes `Max`.
    pub fn new(amount: u64) -> Self {
        if amount >= Self::ENDLESS { Self::Max } else { Self::At(amount) }
    }

    /// Parses `max`, or a number with an optional suffix.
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

    /// Returns the number, or `None` if there is no limit.
    pub fn amount(self) -> Option<u64> {
        match self {
            Self::At(amount) => Some(amount),
            Self::Max => None,
        }
    }

    /// Rounds down to the given multiple, as the kernel does with pages.
    #[must_use]
    pub fn floor(self, multiple: u64) -> Self {
        self.amount().map_or(self, |amount| Self::At(amount - amount % multiple))
    }

    /// Multiplies by a fraction, and rounds down.
    #[must_use]
    pub fn scale(self, numerator: u64, denominator: u64) -> Self {
        self.amount().map_or(self, |amount| {
            let scaled =
                u128::from(amount) * u128::from(numerator) / u128::from(denominator.max(1));
            u64::try_from(scaled).map_or(Self::Max, Self::new)
        })
    }

    /// Returns the difference if this limit is above `other`, and `None` otherwise.
    pub fn minus(self, other: Self) -> Option<Self> {
        (self > other).then(|| {
            self.amount().zip(other.amount()).map_or(Self::Max, |(high, low)| Self::At(high - low))
        })
    }

    /// Adds two limits. The sum is `Max` if either one is.
    #[must_use]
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
