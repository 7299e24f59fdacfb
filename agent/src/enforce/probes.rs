//! What the metrics and health endpoints show.

use std::{collections::BTreeMap, time::Duration};

use super::{Engine, core::Chore};
use crate::report::{Census, Probes};

impl Probes for Engine {
    fn metrics(&self) -> String {
        let mut locked = self.0.lock();
        let core = &mut *locked;
        core.oom_series.keep_for(core.ledger.container_names());
        let mut unenforced = BTreeMap::new();
        for state in core.ledger.unit_ids().iter().flat_map(|id| core.states(id)) {
            *unenforced.entry(state).or_default() += 1;
        }
        self.0.metrics.lost(core.observer.backend(), core.lost);
        self.0.metrics.events_dropped(core.events_dropped);
        let census = Census {
            pods: core.ledger.pods().len(),
            containers: core.ledger.containers().len(),
            policies: core.world.catalog.policies().len(),
            policy_errors: core.policy_problems.len(),
            watches: core.owners.len(),
            paused: usize::from(core.world.pause.is_some())
                + core.ledger.pods().map(|pod| pod.pauses.len()).sum::<usize>(),
            claims: core.ledger.pods().map(|pod| pod.operators.count()).sum(),
            unenforced,
            oom: core.oom_series.clone(),
            levels: core.queue.tallies(),
            rollouts: core.rollouts.census(),
        };
        self.0.metrics.waits(core.queue.take_waits());
        drop(locked);
        self.0.metrics.render(&census)
    }

    async fn health(&self) -> Result<(), String> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.0.lock().chores.push_back(Chore::Answer(sender));
        let answered = tokio::time::timeout(Duration::from_secs(10), receiver).await;
        answered.map(drop).map_err(|_| "no worker has been free for 10 seconds".into())
    }

    fn readiness(&self) -> Result<(), String> {
        let core = self.0.lock();
        if core.world.restores() && !core.is_restored() {
            return Err("not everything has been put back; cgwarden restore says what".into());
        }
        match core.unverified.len() {
            0 => core
                .nri_problem
                .as_ref()
                .map_or(Ok(()), |why| Err(format!("not connected to NRI: {why}"))),
            left => Err(format!("{left} restored cgroups are still to be verified")),
        }
    }
}
