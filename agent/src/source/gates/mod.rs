//! The gatekeeper: takes each pod that stands at a check through its rules.
//!
//! It has a thread of its own, which sleeps and asks nobody anything while no change is under way.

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
/// News that comes faster than this is taken together.
const GAP: Duration = Duration::from_millis(100);

/// Call this once the engine has started. Without a cluster, budgets hold on this node alone.
pub fn spawn(engine: Engine, cluster: Option<Cluster>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let keeper = Keeper {
        budgets: Budgets::new(engine.clone(), cluster.clone()),
        calls: Calls::new(engine.clone(), cluster.clone()),
        engine,
        cluster,
        trouble: None,
    };
    thread::Builder::new()
        .name("cgwarden-gates".into())
        .spawn(move || runtime.block_on(keeper.run()))
        .map(drop)
}

struct Keeper {
    engine: Engine,
    cluster: Option<Cluster>,
    budgets: Budgets,
    calls: Calls,
    /// The last failure that no pod's wait tells of.
    trouble: Option<String>,
}

impl Keeper {
    async fn run(mut self) {
        let (mut last, mut idle_rounds, mut due) = (Agenda::default(), 0_u32, Some(Instant::now()));
        loop {
            let (agenda, next) = rollouts::agenda(&self.engine);
            let next = next.map(|next| Instant::now() + next);
            if agenda != last || due.is_some_and(|due| due <= Instant::now()) {
                let trouble = self.round(&agenda).await.err();
                let has_moved = self.budgets.have_moved() || agenda != last;
                idle_rounds = if has_moved { 1 } else { idle_rounds.saturating_add(1) };
                if let (Some(trouble), None) = (&trouble, &self.trouble) {
                    self.engine.warn(Name::default(), trouble.clone());
                }
                let pause = RETRY.delay(idle_rounds);
                due = (!agenda.checks.is_empty() || trouble.is_some())
                    .then(|| Instant::now() + pause);
                (last, self.trouble) = (agenda, trouble);
            }
            sleep(GAP).await;
            let wake = due.into_iter().chain(next).min();
            tokio::select! {
                () = rollouts::wait_for_change(&self.engine) => {}
                () = self.calls.news() => due = Some(Instant::now()),
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
            }
        }
    }

    async fn round(&mut self, agenda: &Agenda) -> Result<(), String> {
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
        let mut result = self.budgets.settle(&objects, &mut cases, &agenda.changing).await;
        self.calls.ask(&mut cases);
        for (check, outcome) in cases {
            rollouts::conclude(&self.engine, check, outcome.map(drop)).await;
        }
        for (cluster, readiness) in self
            .cluster
            .iter()
            .flat_map(|cluster| agenda.readiness.iter().map(move |one| (cluster, one)))
        {
            result = result.and(cluster.set_readiness(readiness).await);
        }
        result
    }

    /// A file wins over the cluster.
    async fn look_up(&self, namespace: &str, name: &str) -> Lookup {
        match (rollouts::rules_from_files(&self.engine, namespace, name), &self.cluster) {
            (None, Some(cluster)) => cluster.rules(namespace, name).await,
            (found, _) => Ok(found),
        }
    }
}
