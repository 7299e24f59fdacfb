//! Starts and stops the engine's threads.

use std::io;

use cgwarden_model::event::Trigger;

use super::{expiry, flush, handle::Engine, state::TimerKey, systemd, worker};

/// Starts the threads, which first reconcile everything that the store has restored.
pub fn start(engine: &Engine) -> io::Result<()> {
    queue_first_pass(engine);
    flush::spawn(engine)?;
    if let Some(socket) = &engine.config().systemd_socket {
        systemd::spawn(engine.clone(), socket.clone())?;
    }
    (0..worker::WORKERS).try_for_each(|_| worker::spawn(engine.clone()))
}

pub(super) fn queue_first_pass(engine: &Engine) {
    engine.update(|state, now| {
        expiry::expire(&mut state.resolver(now));
        state.resolver(now).resolve_all("the agent started");
        state.readiness.await_reconciles(state.ledger.ids());
        state.schedule.rescan(&state.ledger, Trigger::Sweep);
        state.schedule.set_timer(TimerKey::Resync, Some(now + engine.config().resync));
    });
}

/// Ends the workers, and waits until everything is stored. Every cgroup keeps its values.
pub async fn stop(engine: &Engine) {
    engine.update(|state, _| state.schedule.stop());
    flush::flush_events(engine).done().await;
}
