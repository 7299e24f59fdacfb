//! How a command waits for its turn and for its effect.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::{engine::Engine, queue::Rejection};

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
    let all = futures_util::future::join_all(reconciles);
    let _ = tokio::runtime::Handle::current()
        .block_on(async { tokio::time::timeout(RECONCILE_TIMEOUT, all).await });
}

/// Applies a change of the mode to every cgroup. Blocks until it is stored and has been reconciled.
pub fn apply_to_all(engine: &Engine, cause: &str) {
    let reconciles: Vec<_> = engine.update(|state, now| {
        state.resolver(now).resolve_all(cause);
        let wait = |id| {
            state.schedule.enqueue(&id).all = true;
            state.schedule.wait_for(&id)
        };
        state.ledger.ids().into_iter().map(wait).collect()
    });
    engine.commit().wait();
    for_reconciles(reconciles);
}
