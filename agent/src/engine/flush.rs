//! The journal thread, which counts and logs events and hands them to the store thread.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use cgwarden_model::{
    event::{Detail, Event},
    identity::Name,
};

use super::{handle::Engine, state::State};
use crate::{
    clock::Time,
    report::{self, Bound},
    store::{Batch, Commit, CommitReport, NotStored},
};

/// How long a command or a step of a rollout waits for its change to be stored.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// How often the journal thread checks whether a backlog of repairs has cleared.
const BACKLOG_POLL: Duration = Duration::from_millis(20);

/// Starts the store thread and the journal thread.
pub fn spawn(engine: &Engine) -> io::Result<()> {
    let reporter = engine.clone();
    engine.store().spawn(move |report| report_commit(&reporter, report))?;
    let engine = engine.clone();
    let run = move || {
        let wakeup = engine.read(|state| state.journal.wakeup());
        loop {
            let due = engine.lock_repeats().next_deadline();
            wakeup.wait_at_most(due.map(|due| due.saturating_sub(engine.clock().now())));
            // A backlog of repairs gets the CPUs first.
            while engine.read(|state| state.schedule.is_backed_up() && state.journal.can_wait()) {
                thread::sleep(BACKLOG_POLL);
            }
            flush(&engine, engine.clock().now());
            engine.metrics().tidy();
        }
    };
    thread::Builder::new().name("cgwarden-events".into()).spawn(run).map(drop)
}

/// Counts and logs the waiting events, and has them stored with every other change so far.
pub fn flush_events(engine: &Engine) -> Commit {
    flush(engine, engine.clock().now());
    engine.store().flush()
}

/// Does the same, and also ends the folding of every repeated drift.
pub(super) fn flush_everything(engine: &Engine) -> Commit {
    flush(engine, Time::MAX);
    engine.store().flush()
}

/// `due` is the time up to which folded drift is due.
fn flush(engine: &Engine, due: Time) {
    // This lock also keeps the events in order when two threads flush.
    let mut repeats = engine.lock_repeats();
    let (events, waits) =
        engine.update(|state, _| (state.journal.take_events(), state.schedule.take_waits()));
    engine.metrics().waits(waits);
    // Events are counted before they are stored, so that whoever has seen one finds it in the metrics.
    for event in &events {
        engine.metrics().event(event);
    }
    let mut events = repeats.fold(events, engine.clock().now());
    events.extend(repeats.take_due(due));
    for event in &events {
        report::log(event);
        if event.concerns_owner() {
            // Without Kubernetes nobody listens.
            let _ = engine.notices().send(event.clone());
        }
    }
    engine.update(|State { ledger, context, .. }, _| {
        // A kill only counts as reported in the transaction that has its event.
        for Event { name, detail, .. } in &events {
            if let (Detail::Oom { count, .. }, Some(id)) = (detail, &name.id)
                && let Some(container) = ledger.edit_container(id)
            {
                container.oom.note_event_stored(*count);
            }
        }
        engine.store().submit(Batch::of_unsaved(ledger, context).with_events(events));
    });
}

/// Waits until every change so far is stored, but not beyond `timeout` after `since`.
pub async fn stored(engine: &Engine, since: Instant, timeout: Duration) -> Result<(), NotStored> {
    engine.commit().stored(since, timeout).await.inspect_err(|why| report_wait(engine, why))
}

/// Blocks until a commit is done, but no longer than `timeout`.
pub fn wait_for(engine: &Engine, commit: Commit, timeout: Duration) -> Result<(), NotStored> {
    commit.wait(timeout).inspect_err(|why| report_wait(engine, why))
}

fn report_wait(engine: &Engine, why: &NotStored) {
    let NotStored::Late { is_first } = why else { return };
    engine.metrics().bound_reached(Bound::StoreTimeout);
    if *is_first {
        let message = "the database does not answer in time; enforcement goes on, but replies to the runtime are not edited until it does";
        engine.warn(Name::default(), message.into());
    }
}

pub fn report_commit(engine: &Engine, report: CommitReport) {
    match report {
        CommitReport::Failed { error, is_first } => {
            engine.metrics().store_error();
            if is_first {
                let message = format!(
                    "cannot write the database; enforcement goes on, but a restart would lose what changes until a later try works: {error}"
                );
                engine.warn(Name::default(), message);
            }
        }
        CommitReport::Replaced(message) => engine.update(|state, _| {
            state.ledger.mark_all_unsaved();
            state.context.mark_unsaved();
            state.journal.warn(Name::default(), message);
        }),
        CommitReport::Recovered => engine.warn(Name::default(), "the database works again".into()),
    }
}
