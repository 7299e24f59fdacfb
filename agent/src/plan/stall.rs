//! Tells a stall at `memory.high` from reclaim that keeps up, and says what is to be done about one.
//!
//! A process whose cgroup stays above `memory.high` after reclaim sleeps for up to 2 s on each
//! allocation: `calculate_high_delay` in <https://github.com/torvalds/linux/blob/v6.1/mm/memcontrol.c>.

use std::time::Duration;

use cgwarden_model::{
    policy::{Manager, OnStall},
    setting::File,
};

use super::mode::{Mode, Purpose, WritePolicy, write_policy};
use crate::{
    clock::Time,
    ledger::{CgroupState, InPod, Winner},
};

/// How long a cgroup has to be held before that counts as a stall.
const STALL_TIME: Duration = Duration::from_secs(6);
/// The time between two samples of a cgroup that is above its `memory.high`.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long the kernel's notifications are ignored after a sample that shows no trouble. A reader of
/// files causes a hundred of them a second.
const QUIET_TIME: Duration = Duration::from_secs(2);
/// The counter of `high` events can stand still for this long while a process sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(3);
const LEAST_PRESSURE_PERCENT: u64 = 50;

/// One reading of a cgroup's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub high: u64,
    pub usage: u64,
    /// The page cache that reclaim can drop without a write, mapped or not.
    pub clean_cache: u64,
    /// The total time in which some process waited for memory. It is `None` without PSI.
    pub waited: Option<Duration>,
    /// The `high` counter of `memory.events`.
    pub high_events: u64,
}

/// What follows from a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Take the next sample at this time.
    SampleAt(Time),
    /// Take the next sample at the kernel's first notification after this time.
    ListenAt(Time),
    /// The cgroup has newly stalled, with this percentage of memory pressure if the kernel has PSI.
    Stalled { pressure: Option<u64> },
}

/// The recent samples of one cgroup.
#[derive(Debug, Default)]
pub struct StallDetector {
    /// The samples since the cgroup has been above its `memory.high`, back to [`STALL_TIME`] ago.
    samples: Vec<(Time, Sample)>,
    /// Whether the present stall has been reported.
    is_reported: bool,
}

impl Sample {
    /// The kernel only makes a process sleep from about 1% above `memory.high`.
    fn is_above_high(self) -> bool {
        self.usage.saturating_sub(self.clean_cache) > self.high + self.high / 100
    }
}

impl StallDetector {
    pub fn take(&mut self, sample: Sample, now: Time) -> Verdict {
        if !sample.is_above_high() {
            *self = Self::default();
            return Verdict::ListenAt(now + QUIET_TIME);
        }
        if self.is_reported {
            // The stall is over once a sample shows less usage, and no notification tells of that.
            return Verdict::SampleAt(now + STALL_TIME);
        }
        self.samples.push((now, sample));
        let Some(start) = self.samples.iter().rposition(|(time, _)| *time + STALL_TIME <= now)
        else {
            return Verdict::SampleAt(now + SAMPLE_INTERVAL);
        };
        self.samples.drain(..start);
        let (since, first) = self.samples[0];
        let waited =
            sample.waited.zip(first.waited).map(|(last, first)| last.saturating_sub(first));
        let pressure =
            waited.map(|waited| waited.as_micros() * 100 / now.saturating_sub(since).as_micros());
        let pressure = pressure.map(|percent| u64::try_from(percent).unwrap_or(100).min(100));
        if pressure
            .map_or_else(|| self.keeps_hitting_high(), |percent| percent >= LEAST_PRESSURE_PERCENT)
        {
            self.is_reported = true;
            Verdict::Stalled { pressure }
        } else if sample.high_events == first.high_events {
            // Nothing allocates, so nothing is held.
            self.samples.clear();
            Verdict::ListenAt(now)
        } else {
            Verdict::SampleAt(now + SAMPLE_INTERVAL)
        }
    }

    fn keeps_hitting_high(&self) -> bool {
        self.samples.iter().all(|(time, sample)| {
            let later = self.samples.iter().find(|(later, _)| *later >= *time + LONGEST_SLEEP);
            later.is_none_or(|(_, later)| later.high_events > sample.high_events)
        })
    }
}

/// Returns the claim whose `memory.high` is in force, if it is one that can stall the workload.
pub fn claim_that_can_stall(cgroup: &CgroupState) -> Option<&Winner> {
    let key = File::MemoryHigh.into();
    let winner = cgroup.desired().get(&key)?.winner.as_ref()?;
    cgroup.known(&key).last_verified.as_ref()?.limit()?.amount()?;
    (winner.manager != Manager::Runtime && cgroup.lift.is_none()).then_some(winner)
}

/// Returns why a stalled cgroup keeps its `memory.high`, or `None` if that is to be lifted.
/// `has_max` is whether the container or its pod has a `memory.max`.
pub fn reason_to_keep_high(
    in_pod: InPod<'_>,
    winner: &Winner,
    has_max: bool,
    mode: Mode,
) -> Option<&'static str> {
    let mut immutable = in_pod.container.iter().flat_map(|container| &container.immutable);
    if matches!(winner.manager, Manager::Operator(_)) {
        Some("an operator has claimed it")
    } else if immutable.any(|fixed| fixed.file.file == File::MemoryHigh) {
        Some("it is immutable")
    } else if winner.on_stall == OnStall::Report {
        Some("the policy has onStall: Report")
    } else if !has_max {
        Some("there is no memory.max, so nothing else would bound the workload")
    } else if write_policy(mode, in_pod.cgroup().is_paused(), Purpose::Claim)
        != WritePolicy::Allowed
    {
        Some("an operator has paused it")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MI: u64 = 1 << 20;

    /// Returns the seconds at which a stall is reported, for a workload that is sampled as the
    /// detector asks.
    fn stalls(sample_at: impl Fn(u64) -> Sample) -> Vec<u64> {
        let (mut detector, mut now, mut stalls) =
            (StallDetector::default(), Time::ZERO, Vec::new());
        while now < Time::from_mins(1) {
            now = match detector.take(sample_at(now.as_secs()), now) {
                Verdict::SampleAt(time) | Verdict::ListenAt(time) => {
                    time.max(now + SAMPLE_INTERVAL)
                }
                Verdict::Stalled { .. } => {
                    stalls.push(now.as_secs());
                    now + SAMPLE_INTERVAL
                }
            };
        }
        stalls
    }

    fn leak(second: u64) -> Sample {
        Sample {
            high: 100 * MI,
            usage: 110 * MI,
            clean_cache: 0,
            waited: Some(Duration::from_millis(900 * second)),
            high_events: second / 2,
        }
    }

    #[test]
    fn a_leak_is_one_stall_after_six_seconds_with_or_without_psi() {
        assert_eq!(stalls(leak), [6]);
        assert_eq!(stalls(|second| Sample { waited: None, ..leak(second) }), [6]);
    }

    #[test]
    fn a_second_stall_is_reported_once_the_first_has_ended() {
        let usage = |second| if (20..30).contains(&second) { 50 * MI } else { 110 * MI };
        assert_eq!(stalls(|second| Sample { usage: usage(second), ..leak(second) }), [6, 37]);
    }

    #[test]
    fn a_reader_is_no_stall_however_high_its_pressure() {
        assert_eq!(stalls(|second| Sample { clean_cache: 90 * MI, ..leak(second) }), [0; 0]);
    }

    #[test]
    fn usage_above_high_is_no_stall_while_little_waits() {
        let waited = |second: u64| Some(Duration::from_millis(300 * second));
        assert_eq!(stalls(|second| Sample { waited: waited(second), ..leak(second) }), [0; 0]);
        assert_eq!(
            stalls(|second| Sample { waited: None, high_events: 7, ..leak(second) }),
            [0; 0]
        );
    }
}
