//! The back-off that every retry in the agent uses.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Every back-off in the agent has reached its longest delay after this many failures.
const MAX_GROWTH_STEPS: u32 = 64;

/// Delays that grow exponentially, with jitter so that many retries do not fall together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: f32,
}

impl Backoff {
    /// Returns a back-off whose delay doubles from `first` up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, factor: 2.0 }
    }

    /// Makes the delay grow by `factor` with each failure.
    pub const fn with_factor(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    /// Returns how long to wait after `failures` failures in a row. The jitter takes off up to
    /// half of the delay, and never adds to it.
    pub fn delay(self, failures: u32) -> Duration {
        // backon's jitter adds up to as much again, so it is given half of each bound.
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(self.first / 2)
            .with_max_delay(self.longest / 2)
            .with_factor(self.factor)
            .with_jitter()
            .without_max_times()
            .build();
        let steps = failures.saturating_sub(1).min(MAX_GROWTH_STEPS);
        delays.nth(steps as usize).expect("the delays never end").min(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));

    #[test]
    fn delays_double_up_to_the_longest() {
        for (failures, seconds) in [(0, 1), (1, 1), (2, 2), (3, 4), (4, 8), (5, 8), (u32::MAX, 8)] {
            let (delay, bound) = (BACKOFF.delay(failures), Duration::from_secs(seconds));
            assert!((bound / 2..=bound).contains(&delay), "{delay:?} after {failures} failures");
        }
    }

    #[test]
    fn retries_after_the_same_failure_are_spread_out() {
        let delays: BTreeSet<_> = (0..20).map(|_| BACKOFF.delay(1)).collect();
        assert!(delays.len() > 10, "{delays:?}");
    }
}
