//! Starts and stops the engine's threads.

use std::{io, time::Duration};

use cgwarden_model::event::Trigger;

use super::{
    expiry, flush,
    handle::Engine,
    oom, stall,
    state::{State, TimerKey},
    systemd, withdraw, worker,
};

/// How long a stopping agent waits for the disk.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts the threads, which first reconcile everything that the store has restored.
pub fn start(engine: &Engine) -> io::Result<()> {
    queue_first_pass(engine);
    flush::spawn(engine)?;
    stall::spawn(engine.clone())?;
    let sockets = &engine.config().systemd_sockets;
    if !sockets.is_empty() {
        systemd::spawn(engine.clone(), sockets.clone())?;
    }
    (0..worker::WORKERS).try_for_each(|_| worker::spawn(engine.clone()))
}

pub(super) fn queue_first_pass(engine: &Engine) {
    engine.update(|state, now| {
        expiry::expire(&mut state.resolver(now));
        // A cgroup that is reconciled before it is resolved would lose its values.
        let ids = state.ledger.ids();
        state.resolver(now).resolve_each(&ids, "the agent started");
        let State { ledger, schedule, readiness, .. } = state;
        readiness.await_reconciles(ids);
        schedule.rescan(ledger, Trigger::Sweep);
        schedule.set_timer(TimerKey::Resync, Some(now + engine.config().resync));
        schedule.set_timer(TimerKey::Leftovers, ledger.leftovers.next_deadline());
    });
}

/// Ends the workers, and blocks until everything is stored. Every cgroup keeps its values, apart from
/// boosts and a pod's derived burst and idle.
pub fn stop(engine: &Engine) {
    withdraw::withdraw(engine);
    engine.update(|state, _| state.schedule.stop());
    oom::report_all_kills(engine);
    if let Err(error) = flush::flush_everything(engine).wait(STOP_TIMEOUT) {
        tracing::error!(%error, "the last changes are not stored");
    }
}
