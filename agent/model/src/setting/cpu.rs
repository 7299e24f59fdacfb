//! CPU bandwidth, and the two ways in which runtimes turn shares into a weight.

use std::{fmt, ops::RangeInclusive};

use super::{Invalid, Limit, Units};

/// The period of a new cgroup, in microseconds.
pub const DEFAULT_PERIOD: u64 = 100_000;
/// The smallest quota that the kernel accepts, in microseconds.
pub const MIN_QUOTA: u64 = 1000;
/// The periods that the kernel accepts, in microseconds.
pub const PERIODS: RangeInclusive<u64> = 1000..=1_000_000;
/// The cgroup v2 weights that the kernel accepts.
pub const WEIGHTS: RangeInclusive<u64> = 1..=10_000;
/// The cgroup v1 shares that the kernel accepts.
pub(super) const SHARES: RangeInclusive<u64> = 2..=262_144;

/// Converts a CPU request in thousandths of a CPU to shares, as kubelet does.
pub fn shares_for(millis: u64) -> u64 {
    (millis.saturating_mul(1024) / 1000).clamp(*SHARES.start(), *SHARES.end())
}

/// The contents of `cpu.max`. A request may give only the quota or only the period, and the other
/// then keeps its current value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bandwidth {
    /// The CPU time allowed in each period, in microseconds.
    pub quota: Option<Limit>,
    /// The length of a period, in microseconds.
    pub period: Option<u64>,
}

impl Bandwidth {
    /// Creates a bandwidth with both a quota and a period.
    pub fn new(quota: Limit, period: u64) -> Self {
        Self { quota: Some(quota), period: Some(period) }
    }

    /// Parses `QUOTA` or `QUOTA PERIOD`, as `cpu.max` accepts them.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid::new(text, "a quota and a period, such as \"50000 100000\"");
        let mut words = text.split_whitespace();
        let quota = Limit::parse(words.next().ok_or_else(invalid)?, Units::Kernel);
        let period = words.next().map(str::parse).transpose().map_err(|_| invalid())?;
        match (quota, words.next()) {
            (Ok(quota), None) => Ok(Self { quota: Some(quota), period }),
            _ => Err(invalid()),
        }
    }

    /// Fills in a missing quota or period from `other`.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self { quota: self.quota.or(other.quota), period: self.period.or(other.period) }
    }

    /// Returns the quota that gives the same share of a CPU with another period.
    pub fn quota_per(self, period: u64) -> Limit {
        let quota = self.quota.unwrap_or(Limit::Max);
        quota.scale(period, self.period.unwrap_or(DEFAULT_PERIOD))
    }

    /// Returns the microseconds of CPU time per second, which makes bandwidths comparable.
    pub fn rate(self) -> Limit {
        self.quota_per(1_000_000)
    }

    /// Returns whether `found` equals this bandwidth, either exactly or after systemd's rounding.
    pub fn is_met_by(self, found: Self) -> bool {
        let desired = self.or(found);
        // Without a quota the period means nothing, and systemd writes its default.
        let unlimited = desired.quota == Some(Limit::Max) && found.quota == Some(Limit::Max);
        unlimited || desired == found || desired.rounded_by_systemd() == found
    }

    /// Rounds the rate up to a whole percent of one CPU, as runtimes do when they pass it to
    /// systemd.
    #[must_use]
    pub fn rounded_by_systemd(self) -> Self {
        let (Limit::At(rate), Some(period)) = (self.rate(), self.period) else {
            return self;
        };
        Self::new(Limit::new(rate.next_multiple_of(10_000)).scale(period, 1_000_000), period)
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.quota, self.period) {
            (Some(quota), Some(period)) => write!(f, "{quota} {period}"),
            (Some(quota), None) => quota.fmt(f),
            (None, period) => write!(f, "* {}", period.unwrap_or(DEFAULT_PERIOD)),
        }
    }
}

/// The formula with which a runtime converts cgroup v1 shares to a cgroup v2 weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Curve {
    /// The formula of kubelet, of runc before 1.3.2 and of crun before 1.23.
    #[default]
    Linear,
    /// The formula of later runc and crun, in which 1024 shares give the default weight.
    Quadratic,
}

impl Curve {
    /// Both formulas.
    pub const BOTH: [Self; 2] = [Self::Linear, Self::Quadratic];

    /// Converts shares to a weight.
    #[expect(
        clippy::cast_precision_loss,
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "shares are below 2^18 and weights within 1 to 10,000"
    )]
    pub fn weight(self, shares: u64) -> u64 {
        match self {
            _ if shares <= *SHARES.start() => *WEIGHTS.start(),
            _ if shares >= *SHARES.end() => *WEIGHTS.end(),
            Self::Linear => 1 + (shares - 2) * 9999 / 262_142,
            Self::Quadratic => {
                let log = (shares as f64).log2();
                10_f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0).ceil() as u64
            }
        }
    }

    /// Returns the fewest shares that give `weight`.
    pub fn shares(self, weight: u64) -> u64 {
        let (mut low, mut high) = SHARES.into_inner();
        while low < high {
            let middle = low.midpoint(high);
            if self.weight(middle) < weight {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }

    /// Returns the curve that converts `shares` to `weight`, if exactly one does.
    pub fn seen(shares: u64, weight: u64) -> Option<Self> {
        let mut fitting = Self::BOTH.into_iter().filter(|curve| curve.weight(shares) == weight);
        match (fitting.next(), fitting.next()) {
            (Some(only), None) => Some(only),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn curves_give_the_weights_that_runtimes_write() {
        let shares = [2, 10, 51, 102, 256, 512, 1024, 2000, 2048, 4096, 16384, 262_144];
        let linear = [1, 1, 2, 4, 10, 20, 39, 77, 79, 157, 625, 10000];
        let quadratic = [1, 4, 11, 17, 35, 59, 100, 170, 174, 303, 942, 10000];
        assert_eq!(shares.map(|s| Curve::Linear.weight(s)), linear);
        assert_eq!(shares.map(|s| Curve::Quadratic.weight(s)), quadratic);
    }

    #[test]
    fn a_weight_names_its_curve_only_where_they_differ() {
        assert_eq!(Curve::seen(2000, 77), Some(Curve::Linear));
        assert_eq!(Curve::seen(2000, 170), Some(Curve::Quadratic));
        assert_eq!(Curve::seen(2000, 100), None);
        assert_eq!(Curve::seen(2, 1), None);
    }

    #[test]
    fn the_rounding_of_systemd_is_no_difference() {
        let met = |desired, found| {
            Bandwidth::parse(desired).unwrap().is_met_by(Bandwidth::parse(found).unwrap())
        };
        assert!(met("409600 100000", "410000 100000"));
        assert!(met("5100", "6000 100000"));
        assert!(met("max 50000", "max 100000"));
        assert!(!met("409600 100000", "420000 100000"));
        assert!(!met("409600 100000", "409700 100000"));
        assert!(!met("50000 100000", "5000 10000"));
        assert!(!met("max 100000", "1000 100000"));
    }

    proptest! {
        #[test]
        fn every_weight_has_shares(weight in WEIGHTS) {
            for curve in Curve::BOTH {
                prop_assert_eq!(curve.weight(curve.shares(weight)), weight);
            }
        }
    }
}
