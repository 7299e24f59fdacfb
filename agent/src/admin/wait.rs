//! How a command waits for its turn and for its effect.

use std::time::{Duration, Instant};

use cgwarden_model::identity::{ManagedId, Target};
use tokio::sync::oneshot;

use super::{error::AdminError, target};
use crate::{
    engine::{Engine, flush, state::CGROUPS_PER_LOCK},
    queue::Rejection,
};

/// A write can block in reclaim for longer than this. The work goes on after the command returns.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs a command once its priority level has a seat, away from the thread that answers hooks.
///
/// The seat is only given back if this is awaited to its end.
pub async fn in_turn<T: Send + 'static>(
    engine: Engine,
    verb: &'static str,
    namespace: Option<String>,
    command: impl FnOnce(&Engine) -> T + Send + 'static,
) -> Result<T, Rejection> {
    let verdict = engine.update(|state, now| state.schedule.request_seat(verb, namespace, now));
    let seat = verdict.await.unwrap_or(Err(Rejection::TimeOut))?;
    let run = move || {
        let result = command(&engine);
        engine.update(|state, now| state.schedule.finish_command(seat, now));
        result
    };
    // The task only fails to run when the agent is stopping.
    tokio::task::spawn_blocking(run).await.map_err(|_| Rejection::TimeOut)
}

/// Blocks until these reconciles are complete, or for [`RECONCILE_TIMEOUT`].
pub fn for_reconciles(reconciles: impl IntoIterator<Item = oneshot::Receiver<()>>) {
    for_reconciles_until(reconciles, Instant::now() + RECONCILE_TIMEOUT);
}

fn for_reconciles_until(
    reconciles: impl IntoIterator<Item = oneshot::Receiver<()>>,
    deadline: Instant,
) {
    let all = futures_util::future::join_all(reconciles);
    let _ = tokio::runtime::Handle::current()
        .block_on(async { tokio::time::timeout_at(deadline.into(), all).await });
}

/// Blocks until every change so far is stored, together with its events.
pub fn for_store(engine: &Engine) -> Result<(), AdminError> {
    Ok(flush::wait_for(engine, flush::flush_events(engine), flush::STORE_TIMEOUT)?)
}

/// Applies a change of the mode to a target, or else to every cgroup. Blocks until it is stored and
/// has been reconciled.
pub fn apply_mode(engine: &Engine, target: Option<&Target>, cause: &str) -> Result<(), AdminError> {
    let ids: Vec<ManagedId> = engine.update(|state, now| {
        let Some(target) = target else {
            state.resolver(now).resolve_all(cause);
            return state.ledger.ids();
        };
        // A target that has ended meanwhile has nothing to reconcile.
        let Ok(found) = target::find(&state.ledger, target) else { return Vec::new() };
        let (uid, managed) = (found.pod.uid.clone(), found.managed());
        let ids = [managed.id()].into_iter().chain(managed.containers()).collect();
        state.resolver(now).resolve_pod(&uid, cause);
        ids
    });
    engine.finish_resolving();
    let stored = for_store(engine);
    // A few at a time, so that the hooks in the same priority level do not wait behind all of them.
    let deadline = Instant::now() + RECONCILE_TIMEOUT;
    for ids in ids.chunks(CGROUPS_PER_LOCK) {
        let reconciles: Vec<_> = engine.update(|state, _| {
            let wait = |id| {
                state.schedule.enqueue(id).all = true;
                state.schedule.wait_for(id)
            };
            ids.iter().map(wait).collect()
        });
        for_reconciles_until(reconciles, deadline);
    }
    stored
}
