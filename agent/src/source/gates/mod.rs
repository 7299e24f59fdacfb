//! The gates thread, which evaluates the transition rules of each pod that is waiting at a check.
//!
//! While no gated change is under way, the thread sleeps and sends no requests.

mod budgets;
mod calls;
mod case;
mod client;
mod conversation;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io, thread,
    time::Duration,
};

use cgwarden_model::identity::Name;
use tokio::time::{Instant, sleep, sleep_until};

use self::{
    budgets::Budgets,
    calls::Calls,
    case::{Case, ObjectKey},
};
use super::kubernetes::gates::Cluster;
use crate::{
    backoff::Backoff,
    engine::{Engine, rollouts, state::Agenda},
    gate::{Check, Lookup},
};

/// The delays between the rounds of checks while no pod moves on.
const RETRY: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(15)).with_factor(1.25);
/// The shortest time between two rounds. Changes that arrive faster are handled in one round.
const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(100);

/// Starts the gates thread. Call this after the engine has started. Without a cluster, a budget
/// only counts the pods of this node.
pub fn spawn(engine: Engine, cluster: Option<Cluster>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let gates = GatesThread {
        budgets: Budgets::new(engine.clone(), cluster.clone()),
        calls: Calls::new(engine.clone(), cluster.clone()),
        engine,
        cluster,
        last_error: None,
    };
    thread::Builder::new()
        .name("cgwarden-gates".into())
        .spawn(move || runtime.block_on(gates.run()))
        .map(drop)
}

struct GatesThread {
    engine: Engine,
    cluster: Option<Cluster>,
    budgets: Budgets,
    calls: Calls,
    /// The error of the last round, unless it is already reported as the reason why a pod waits.
    last_error: Option<String>,
}

impl GatesThread {
    async fn run(mut self) {
        let (mut last_agenda, mut idle_rounds, mut retry_at) =
            (Agenda::default(), 0_u32, Some(Instant::now()));
        loop {
            let (agenda, next) = rollouts::agenda(&self.engine);
            let next = next.map(|next| Instant::now() + next);
            if agenda != last_agenda || retry_at.is_some_and(|retry_at| retry_at <= Instant::now())
            {
                let error = self.run_round(&agenda).await.err();
                let has_changed = self.budgets.take_holders_changed() || agenda != last_agenda;
                idle_rounds = if has_changed { 1 } else { idle_rounds.saturating_add(1) };
                if let (Some(error), None) = (&error, &self.last_error) {
                    self.engine.warn(Name::default(), error.clone());
                }
                let delay = RETRY.delay(idle_rounds);
                let needs_retry = !agenda.checks.is_empty() || error.is_some();
                retry_at = if needs_retry { Some(Instant::now() + delay) } else { None };
                (last_agenda, self.last_error) = (agenda, error);
            }
            sleep(MIN_ROUND_INTERVAL).await;
            let wake = retry_at.into_iter().chain(next).min();
            tokio::select! {
                () = rollouts::wait_for_change(&self.engine) => {}
                () = self.calls.wait_for_change() => retry_at = Some(Instant::now()),
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
            }
        }
    }

    async fn run_round(&mut self, agenda: &Agenda) -> Result<(), String> {
        let mut objects: BTreeMap<ObjectKey, Lookup> = BTreeMap::new();
        for check in &agenda.checks {
            for name in &check.gates {
                if let Entry::Vacant(entry) = objects.entry((check.namespace.clone(), name.clone()))
                {
                    entry.insert(self.look_up(&check.namespace, name).await);
                }
            }
        }
        let case = |check| {
            (check, Check::demands(check, |name| &objects[&(check.namespace.clone(), name.into())]))
        };
        let mut cases: Vec<Case<'_>> = agenda.checks.iter().map(case).collect();
        let mut result = self.budgets.assign_slots(&objects, &mut cases, &agenda.changing).await;
        self.calls.check_webhooks(&mut cases);
        for (check, outcome) in cases {
            rollouts::conclude(&self.engine, check, outcome.map(drop)).await;
        }
        if let Some(cluster) = &self.cluster {
            for readiness in &agenda.readiness {
                result = result.and(cluster.set_readiness(readiness).await);
            }
        }
        result
    }

    /// Looks up a rule object. One in a policy file takes precedence over one in the cluster.
    async fn look_up(&self, namespace: &str, name: &str) -> Lookup {
        match (rollouts::rules_from_files(&self.engine, namespace, name), &self.cluster) {
            (None, Some(cluster)) => cluster.rules(namespace, name).await,
            (found, _) => Ok(found),
        }
    }
}
