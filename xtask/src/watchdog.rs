//! Decides whether a guest has hung, from the lines on its third serial port.
//!
//! The guest's side is `tests/src/heartbeat.rs`. It sends `alive` every few seconds, and brackets
//! each activity, such as a scenario, with `begin SECONDS NAME` and `end NAME`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::table::clock;

/// The longest time from QEMU's start to the first heartbeat. A node starts systemd before that.
const BOOT_LIMIT: Duration = Duration::from_mins(3);
/// The longest time between two heartbeats.
const SILENCE_LIMIT: Duration = Duration::from_secs(45);
/// The longest time for which a live guest may have no activity.
const IDLE_LIMIT: Duration = Duration::from_mins(4);
/// The host asks several times a second. A longer gap means that the host itself was suspended or
/// overloaded, and counts as only this much against the guest.
const LONGEST_TICK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Watchdog {
    /// The time since the guest started. All other times here are readings of this clock.
    now: Duration,
    last_heard: Option<Duration>,
    last_ended: Duration,
    /// The oldest activity comes first.
    activities: Vec<Activity>,
}

struct Activity {
    name: String,
    began: Duration,
    limit: Duration,
}

impl Watchdog {
    /// Takes one line from the guest. Any line shows that the guest is alive.
    pub fn hear(&mut self, line: &str) {
        if self.last_heard.replace(self.now).is_none() {
            self.last_ended = self.now;
        }
        if let Some(name) = line.strip_prefix("end ") {
            self.activities.retain(|activity| activity.name != name);
            self.last_ended = self.now;
        } else if let Some(rest) = line.strip_prefix("begin ")
            && let Some((seconds, name)) = rest.split_once(' ')
            && let Ok(seconds) = seconds.parse()
        {
            let limit = Duration::from_secs(seconds);
            self.activities.push(Activity { name: name.into(), began: self.now, limit });
        }
    }

    /// Lets time pass. Fails with the reason if the guest has now hung.
    pub fn tick(&mut self, elapsed: Duration) -> Result<()> {
        self.now += elapsed.min(LONGEST_TICK);
        let since = |then: Duration| self.now.saturating_sub(then);
        let Some(last_heard) = self.last_heard else {
            ensure!(self.now <= BOOT_LIMIT, "it did not boot in {} s", BOOT_LIMIT.as_secs());
            return Ok(());
        };
        if since(last_heard) > SILENCE_LIMIT {
            bail!(
                "it sent no heartbeat for {} s, while {}",
                SILENCE_LIMIT.as_secs(),
                self.status()
            );
        }
        for Activity { name, began, limit } in &self.activities {
            ensure!(since(*began) <= *limit, "{name} did not end in {} s", limit.as_secs());
        }
        if self.activities.is_empty() && since(self.last_ended) > IDLE_LIMIT {
            bail!("it began nothing for {} s", IDLE_LIMIT.as_secs());
        }
        Ok(())
    }

    /// Says what the guest is doing, and for how long it has done so.
    pub fn status(&self) -> String {
        let describe = |Activity { name, began, .. }: &Activity| {
            format!("{name} ({})", clock(self.now.saturating_sub(*began)))
        };
        if self.last_heard.is_none() {
            "booting".into()
        } else if self.activities.is_empty() {
            "running no scenario".into()
        } else {
            let activities: Vec<_> = self.activities.iter().map(describe).collect();
            format!("running {}", activities.join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets seconds pass, with a heartbeat in each if the guest is alive.
    fn pass(watchdog: &mut Watchdog, seconds: u32, is_alive: bool) -> Result<(), String> {
        for _ in 0..seconds {
            if is_alive {
                watchdog.hear("alive");
            }
            watchdog.tick(Duration::from_secs(1)).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    #[test]
    fn a_guest_that_never_boots_has_hung() {
        let mut watchdog = Watchdog::default();
        pass(&mut watchdog, 180, false).unwrap();
        assert_eq!(pass(&mut watchdog, 1, false).unwrap_err(), "it did not boot in 180 s");
    }

    #[test]
    fn silence_is_a_hang_and_names_what_was_running() {
        let mut watchdog = Watchdog::default();
        watchdog.hear("begin 600 oom::kill");
        pass(&mut watchdog, 45, false).unwrap();
        assert_eq!(
            pass(&mut watchdog, 1, false).unwrap_err(),
            "it sent no heartbeat for 45 s, while running oom::kill (0:46)"
        );
    }

    #[test]
    fn a_stuck_scenario_is_a_hang_although_others_go_on() {
        let mut watchdog = Watchdog::default();
        watchdog.hear("begin 100 stuck");
        for _ in 0..10 {
            watchdog.hear("begin 20 quick");
            pass(&mut watchdog, 10, true).unwrap();
            watchdog.hear("end quick");
        }
        assert_eq!(pass(&mut watchdog, 1, true).unwrap_err(), "stuck did not end in 100 s");
    }

    #[test]
    fn a_slow_activity_gets_its_whole_limit_but_idleness_does_not() {
        let mut watchdog = Watchdog::default();
        watchdog.hear("begin 7200 the benchmark");
        pass(&mut watchdog, 7000, true).unwrap();
        watchdog.hear("end the benchmark");
        pass(&mut watchdog, 240, true).unwrap();
        assert_eq!(pass(&mut watchdog, 1, true).unwrap_err(), "it began nothing for 240 s");
    }

    #[test]
    fn a_suspended_host_does_not_count_against_the_guest() {
        let mut watchdog = Watchdog::default();
        watchdog.hear("begin 60 a scenario");
        watchdog.tick(Duration::from_hours(8)).unwrap();
        assert_eq!(watchdog.status(), "running a scenario (0:02)");
    }
}
