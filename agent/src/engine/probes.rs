//! What `/metrics`, `/healthz` and `/readyz` show.

use std::{collections::BTreeMap, time::Duration};

use tokio::sync::oneshot;

use super::{
    handle::Engine,
    state::{BackgroundJob, State},
    status,
};
use crate::{
    cgroup::counters,
    report::{Bound, CounterSeries, Counters, Probes, ScrapeSnapshot},
};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads each pod's and container's counters. Nothing reads them between two scrapes.
fn read_counters(engine: &Engine) -> CounterSeries {
    let mut cgroups = engine.read_each(|state, id| {
        let in_pod = state.ledger.get(id)?.in_pod()?;
        let deadline = in_pod.container.map(|container| container.dir_deadline);
        Some((deadline, in_pod.managed().name(), state.locations.dirs(id).to_vec()))
    });
    // A container that is ending can overlap with its successor, which has the later deadline.
    cgroups.sort_by_key(|(deadline, ..)| *deadline);
    let mut series = CounterSeries::default();
    for (_, name, dirs) in cgroups {
        let Some(dir) = dirs.first() else { continue };
        let tree = engine.tree().caching(dir);
        let cpu = Some(counters::cpu_of_container(&tree, &dirs)).filter(|cpu| cpu.periods > 0);
        let counters = Counters {
            periods: cpu.map(|cpu| cpu.periods),
            throttled_periods: cpu.map(|cpu| cpu.throttled_periods),
            throttled: cpu.map(|cpu| cpu.throttled),
            bursts: cpu.and_then(|cpu| cpu.bursts),
            peak_memory: counters::peak_memory(&tree, dir),
        };
        series.set(&name, counters);
    }
    series
}

impl Probes for Engine {
    fn scrape(&self) -> String {
        let mut unenforced = BTreeMap::new();
        for state in self.read_each(status::states) {
            *unenforced.entry(state).or_default() += 1;
        }
        let counters = read_counters(self);
        let (snapshot, events_dropped, waits) = self.update(|state, _| {
            let State {
                ledger,
                context,
                locations,
                schedule,
                journal,
                oom,
                policy_status,
                rollouts,
                stalls,
                ..
            } = state;
            oom.prune_series(ledger);
            stalls.prune_series(ledger);
            let pauses: usize = ledger.pods().map(|pod| pod.pauses.len()).sum();
            let snapshot = ScrapeSnapshot {
                pods: ledger.pods().len(),
                containers: ledger.containers().len(),
                policies: context.catalog().policies().len(),
                policy_errors: policy_status.problem_count(),
                watches: locations.watch_count(),
                paused: usize::from(context.mode().pause.is_some()) + pauses,
                claims: ledger.pods().map(|pod| pod.operators.count()).sum(),
                unenforced,
                oom: oom.series().clone(),
                stalls: stalls.series(ledger),
                counters,
                levels: schedule.tallies(),
                rollouts: rollouts.pods_by_phase(),
            };
            (snapshot, journal.dropped() + oom.dropped(), schedule.take_waits())
        });
        self.metrics().events_dropped(events_dropped + self.store().dropped_events());
        self.metrics().waits(waits);
        self.metrics().render(&snapshot)
    }

    async fn health(&self) -> Result<(), String> {
        let (waiter, done) = oneshot::channel();
        self.update(|state, _| state.schedule.push(BackgroundJob::HealthCheck(waiter)));
        let answered = tokio::time::timeout(HEALTH_TIMEOUT, done).await;
        answered.map(drop).map_err(|_| "no worker has been free for 10 seconds".into())
    }

    fn bound_reached(&self, bound: Bound) {
        self.metrics().bound_reached(bound);
    }

    fn readiness(&self) -> Result<(), String> {
        if self.read(|state| state.context.mode().restores()) {
            let is_left = |state: &State, id: &_| {
                [status::unsynced_unit(state, id).is_some()
                    || !status::unrestored(state, id).is_empty()]
            };
            if self.read_each(is_left).contains(&true) {
                return Err("not everything has been put back; cgwarden restore says what".into());
            }
        }
        self.read(|state| state.readiness.check())
    }
}
