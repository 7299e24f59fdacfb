//! The monotonic clock. The engine holds it as a field, so that a test can replace it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use nix::time::{ClockId, clock_gettime};

/// A point on the monotonic clock. That clock counts from boot, so a stored time is still valid
/// after the agent restarts.
pub type Time = Duration;

/// A source of the current [`Time`].
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Time + Send + Sync>);

impl Clock {
    pub fn new(now: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    /// Returns the kernel's `CLOCK_MONOTONIC`.
    pub fn monotonic() -> Self {
        Self::new(|| {
            clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock").into()
        })
    }

    pub fn now(&self) -> Time {
        self.0()
    }

    /// Returns the date of a point on this clock, in RFC 3339.
    pub fn date(&self, time: Time) -> String {
        let date = (SystemTime::now() + time).checked_sub(self.now()).unwrap_or(UNIX_EPOCH);
        humantime::format_rfc3339_seconds(date.max(UNIX_EPOCH)).to_string()
    }
}
