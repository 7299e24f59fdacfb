//! What `/metrics`, `/healthz` and `/readyz` show.

use std::{collections::BTreeMap, time::Duration};

use tokio::sync::oneshot;

use super::{
    handle::Engine,
    state::{BackgroundJob, State},
    status,
};
use crate::report::{Bound, Probes, ScrapeSnapshot};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

impl Probes for Engine {
    fn scrape(&self) -> String {
        let mut unenforced = BTreeMap::new();
        for state in self.read_each(status::states) {
            *unenforced.entry(state).or_default() += 1;
        }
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
                ..
            } = state;
            oom.prune_series(ledger);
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
