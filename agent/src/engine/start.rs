//! Starts and stops the engine's threads.

use std::{io, thread, time::Duration};

use cgwarden_model::event::Trigger;

use super::{
    expiry, flush,
    handle::Engine,
    observe, oom, stall,
    state::{State, TimerKey},
    systemd, withdraw, worker,
};
use crate::clock::Time;

/// How long a stopping agent waits for its last reconciles. With the time for the disk, this stays
/// within the chart's termination grace period.
const WORK_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a stopping agent waits for the disk.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a stopping agent checks whether its last reconciles are done.
const POLL: Duration = Duration::from_millis(10);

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
    let deadline = engine.clock().now() + WORK_TIMEOUT;
    let withdrawn = withdraw::begin(engine);
    while !withdraw::is_done(engine, &withdrawn) {
        if engine.clock().now() >= deadline {
            tracing::warn!("not every boost and derived value could be taken back in time");
            break;
        }
        thread::sleep(POLL);
    }
    while !try_to_stop_workers(engine, deadline) {
        thread::sleep(POLL);
    }
    oom::report_all_kills(engine);
    if let Err(error) = flush::flush_everything(engine).wait(DISK_TIMEOUT) {
        tracing::error!(%error, "the last changes are not stored");
    }
}

/// Stops the workers and the reading of kernel events, unless a reconcile is left and `deadline` has
/// not passed. The next agent cannot read an event again, so this one has to report its writer.
pub(super) fn try_to_stop_workers(engine: &Engine, deadline: Time) -> bool {
    observe::poll_backlog(engine);
    observe::poll_then(engine, |State { schedule, .. }, now| {
        if !schedule.has_reconciles() || now >= deadline {
            schedule.stop();
        }
        schedule.is_stopping()
    })
}
