//! Huge page sizes.

use std::{fmt, str::FromStr};

use super::{Invalid, Quantity};

const UNITS: [(&str, u8); 3] = [("GB", 30), ("MB", 20), ("KB", 10)];

/// A huge page size, written as in cgroup file names: `64KB`, `2MB`, `1GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageSize {
    log2: u8,
}

impl PageSize {
    /// Returns the size in bytes.
    pub fn bytes(self) -> u64 {
        1 << self.log2
    }

    /// Parses the kernel's spelling, such as `2MB`, or the spelling of a Pod spec, such as `2Mi`.
    pub fn parse_loosely(text: &str) -> Result<Self, Invalid> {
        text.parse().or_else(|error| {
            let bytes = text.parse::<Quantity>().and_then(|quantity| quantity.whole());
            bytes.ok().and_then(Self::of).ok_or(error)
        })
    }

    fn of(bytes: u64) -> Option<Self> {
        let log2 = bytes.checked_ilog2()?.try_into().ok()?;
        (bytes.is_power_of_two() && bytes >= 1024).then_some(Self { log2 })
    }
}

impl FromStr for PageSize {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let size = UNITS.into_iter().find_map(|(unit, shift)| {
            let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
            Self::of(count.checked_mul(1 << shift)?)
        });
        size.ok_or_else(|| Invalid::new(text, "a huge page size such as 2MB or 1GB"))
    }
}

impl fmt::Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, shift) =
            UNITS.into_iter().find(|(_, shift)| self.log2 >= *shift).ok_or(fmt::Error)?;
        write!(f, "{}{unit}", self.bytes() >> shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_name_that_the_kernel_gives_them() {
        for (text, name) in
            [("2MB", "2MB"), ("2048KB", "2MB"), ("2Mi", "2MB"), ("1Gi", "1GB"), ("64KB", "64KB")]
        {
            assert_eq!(PageSize::parse_loosely(text).unwrap().to_string(), name);
        }
        for text in ["3MB", "0MB", "2M", "../2MB", "", "99999999999999GB"] {
            assert!(PageSize::parse_loosely(text).is_err(), "{text}");
        }
    }
}
