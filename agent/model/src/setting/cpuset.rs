//! Sets of CPUs or memory nodes, in the kernel's list form.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Invalid;

/// The largest number of CPUs that Linux supports.
const MAX_IDS: usize = 8192;

/// A set of CPU or memory node ids, such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct IdSet {
    /// Bit `n % 8` of byte `n / 8` stands for id `n`. The last byte is never 0.
    mask: Vec<u8>,
}

impl IdSet {
    /// Returns whether the set has no ids.
    pub fn is_empty(&self) -> bool {
        self.mask.is_empty()
    }

    /// Returns a bit mask with the lowest byte first, which is the form that systemd accepts.
    pub fn mask(&self) -> &[u8] {
        &self.mask
    }

    /// Returns the number of ids.
    pub fn count(&self) -> u64 {
        self.mask().iter().map(|byte| u64::from(byte.count_ones())).sum()
    }

    /// Returns whether every id is also in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.ids().all(|id| other.contains(id))
    }

    /// Returns the ids that are in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        self.ids().filter(|id| other.contains(*id)).collect()
    }

    /// Returns the ids that are in either set.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        self.ids().chain(other.ids()).collect()
    }

    fn contains(&self, id: usize) -> bool {
        self.mask.get(id / 8).is_some_and(|byte| byte >> (id % 8) & 1 == 1)
    }

    fn ids(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len() * 8).filter(|id| self.contains(*id))
    }
}

impl FromIterator<usize> for IdSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ids: I) -> Self {
        let mut mask = Vec::new();
        for id in ids {
            mask.resize(mask.len().max(id / 8 + 1), 0);
            mask[id / 8] |= 1 << (id % 8);
        }
        Self { mask }
    }
}

impl FromStr for IdSet {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (usize, usize) =
                (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < MAX_IDS).then_some(first..=last)
        };
        let mut ranges = text
            .split(',')
            .filter(|part| !part.trim().is_empty())
            .map(range)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| {
                Invalid::new(text, format!("a list such as 0-3,8, of ids below {MAX_IDS}"))
            })?;
        // Skip overlaps, so that many repeated ranges cannot make parsing slow.
        ranges.sort_by_key(|range| *range.start());
        let mut next = 0;
        let unseen = ranges.into_iter().flat_map(|range| {
            let first = next.max(*range.start());
            next = next.max(range.end() + 1);
            first..=*range.end()
        });
        Ok(unseen.collect())
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ids = self.ids().peekable();
        let mut separator = "";
        while let Some(first) = ids.next() {
            let mut last = first;
            while ids.next_if_eq(&(last + 1)).is_some() {
                last += 1;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl From<IdSet> for String {
    fn from(set: IdSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for IdSet {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    #[test]
    fn lists_compare_as_sets() {
        assert_eq!("3,1, 2,2".parse::<IdSet>().unwrap().to_string(), "1-3");
        assert_eq!("0-9,2-4,11".parse::<IdSet>().unwrap().to_string(), "0-9,11");
        assert!("\n".parse::<IdSet>().unwrap().is_empty());
    }

    #[test]
    fn bad_lists_are_refused() {
        for text in ["3-1", "a", "1-", "-1", "0-99999999999", "0-8192", "1 2"] {
            assert!(text.parse::<IdSet>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn agrees_with_a_plain_set(a in btree_set(0_usize..70, 0..40), b in btree_set(0_usize..70, 0..40)) {
            let of = |ids: &BTreeSet<usize>| ids.iter().copied().collect::<IdSet>();
            prop_assert_eq!(of(&a).to_string().parse(), Ok(of(&a)));
            prop_assert_eq!(of(&a).intersection(&of(&b)), of(&(&a & &b)));
            prop_assert_eq!(of(&a).union(&of(&b)), of(&(&a | &b)));
            prop_assert_eq!(of(&a).is_subset(&of(&b)), a.is_subset(&b));
        }
    }
}
