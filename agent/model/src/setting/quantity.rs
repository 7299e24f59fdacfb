//! Kubernetes quantities, such as `64Mi`, `1500m` and `1e6`.

use std::str::FromStr;

use super::{Invalid, quote};

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A quantity that is not negative, rounded up to thousandths as Kubernetes does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quantity {
    thousandths: u128,
    /// The number before an `m` suffix. In a byte count, that suffix is probably a typo for `Mi`.
    milli: Option<String>,
}

impl Quantity {
    /// Returns a count of bytes or items. An `m` suffix is refused as a typo for `Mi`, unless the
    /// number is as large as those with which Kubernetes prints amounts such as `1.2Gi`.
    pub fn whole(&self) -> Result<u64, Invalid> {
        if let Some(number) = self.milli.as_ref().filter(|_| self.rounded_up() < 1024) {
            return Err(Invalid(format!(
                "\"{number}m\" means {number} thousandths; did you mean {number}Mi?"
            )));
        }
        Ok(self.rounded_up())
    }

    /// Rounds up to a whole number, whatever the suffix was.
    pub fn rounded_up(&self) -> u64 {
        u64::try_from(self.thousandths.div_ceil(1000)).unwrap_or(u64::MAX)
    }

    /// Returns the quantity in thousandths, which is how CPUs are counted.
    pub fn millis(&self) -> u64 {
        u64::try_from(self.thousandths).unwrap_or(u64::MAX)
    }

    /// Formats bytes with a binary suffix. A leading `~` marks a rounded amount.
    pub fn show_bytes(bytes: u64) -> String {
        let units = || BINARY.iter().zip(1..).map(|(name, power)| (name, 1_u64 << (10 * power)));
        let Some((name, unit)) = units().filter(|(_, unit)| bytes >= *unit).last() else {
            return bytes.to_string();
        };
        let exact = units().filter(|(_, u)| bytes.is_multiple_of(*u) && bytes / u < 10_000).last();
        if let Some((name, unit)) = exact {
            return format!("{}{name}", bytes / unit);
        }
        let tenths = (u128::from(bytes) * 10 + u128::from(unit / 2)) / u128::from(unit);
        format!("~{}.{}{name}", tenths / 10, tenths % 10)
    }
}

impl FromStr for Quantity {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid::new(text, "a quantity such as 64Mi, 500m or 2");
        let unsigned = text.strip_prefix('+').unwrap_or(text);
        if unsigned.starts_with('-') {
            return Err(Invalid(format!("{} is negative; write max for no limit", quote(text))));
        }
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
        let Some((twos, tens)) = powers(suffix) else {
            return Err(match likely_suffix(suffix) {
                Some(meant) => Invalid(format!("{}; did you mean {number}{meant}?", invalid())),
                None => invalid(),
            });
        };
        let places = i32::try_from(fraction.len()).map_err(|_| invalid())?;
        let tens = tens + 3 - places;
        let digits = digits.saturating_mul(1 << twos);
        let ten_power = 10_u128.saturating_pow(tens.unsigned_abs());
        Ok(Self {
            thousandths: if tens < 0 {
                digits.div_ceil(ten_power)
            } else {
                digits.saturating_mul(ten_power)
            },
            milli: (suffix == "m").then(|| number.to_owned()),
        })
    }
}

/// Returns the exponents of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(usize, i32)> {
    if let Some(index) = BINARY.iter().position(|name| *name == suffix) {
        return Some((10 * (index + 1), 0));
    }
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let tens = match decimal.iter().zip(-3..).find(|(name, _)| **name == suffix) {
        Some((_, thousands)) => 3 * thousands,
        None => suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into(),
    };
    Some((0, tens))
}

/// Guesses the suffix that was meant by a typo such as `MB`, `mi` or ` Gi`.
fn likely_suffix(suffix: &str) -> Option<&'static str> {
    let suffix = suffix.trim().to_ascii_lowercase();
    let letter = suffix.trim_end_matches('b').trim_end_matches('i');
    BINARY.into_iter().find(|name| name[..1].eq_ignore_ascii_case(letter))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn whole(text: &str) -> Result<u64, String> {
        text.parse::<Quantity>().and_then(|q| q.whole()).map_err(|e| e.0)
    }

    #[test]
    fn reads_every_form_that_kubernetes_does() {
        for (text, amount) in [
            ("0", 0),
            ("64Mi", 64 << 20),
            ("1.5Gi", 3 << 29),
            (".5Ki", 512),
            ("+1k", 1000),
            ("129e6", 129_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("1E3", 1000),
            ("0.1", 1),
        ] {
            assert_eq!(whole(text), Ok(amount), "{text}");
        }
        for (text, millis) in [("1500m", 1500), ("0.25", 250), ("2", 2000), ("100u", 1)] {
            assert_eq!(text.parse::<Quantity>().unwrap().millis(), millis, "{text}");
        }
    }

    #[test]
    fn slips_get_the_likely_meaning() {
        for (text, hint) in [
            ("512m", "did you mean 512Mi?"),
            ("512MB", "did you mean 512Mi?"),
            ("1 GiB", "did you mean 1Gi?"),
            ("64K", "did you mean 64Ki?"),
            ("-1", "write max"),
            ("1,5Gi", "not a quantity"),
            ("", "not a quantity"),
        ] {
            assert!(whole(text).unwrap_err().contains(hint), "{text}: {:?}", whole(text));
        }
    }

    #[test]
    fn bytes_are_shown_exactly_where_that_is_short() {
        let shown = [0, 1000, 64 << 20, 1536 << 20, 53_686_272].map(Quantity::show_bytes);
        assert_eq!(shown, ["0", "1000", "64Mi", "1536Mi", "~51.2Mi"]);
    }

    proptest! {
        #[test]
        fn no_text_panics(text in "[-+]?[0-9.]{0,50}([eE]-?[0-9]{0,4}|[KMGEkmni]{0,2})|\\PC{0,12}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert!(quantity.rounded_up() <= quantity.millis());
            }
        }

        #[test]
        fn exact_output_reads_back(amount in 0_u64..20_000, shift in 0_u32..40) {
            let shown = Quantity::show_bytes(amount << shift);
            if !shown.starts_with('~') {
                prop_assert_eq!(whole(&shown), Ok(amount << shift));
            }
        }
    }
}
