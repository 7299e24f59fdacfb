//! The journal thread, which counts and logs events and hands them to the store thread.

use std::{io, thread, time::Duration};

use cgwarden_model::identity::Name;

use super::handle::Engine;
use crate::{
    report,
    store::{Batch, Commit, CommitReport},
};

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
            wakeup.wait();
            // A backlog of repairs gets the CPUs first.
            while engine.read(|state| state.schedule.is_backed_up() && state.journal.can_wait()) {
                thread::sleep(BACKLOG_POLL);
            }
            // Waiting here makes events queue up in the journal, which has a bound.
            flush_events(&engine).wait();
            engine.metrics().tidy();
        }
    };
    thread::Builder::new().name("cgwarden-events".into()).spawn(run).map(drop)
}

/// Counts and logs the waiting events, and has them stored with every other change so far.
pub fn flush_events(engine: &Engine) -> Commit {
    let (events, waits) =
        engine.update(|state, _| (state.journal.take_events(), state.schedule.take_waits()));
    engine.metrics().waits(waits);
    // Events are counted before they are stored, so that whoever has seen one finds it in the metrics.
    for event in &events {
        engine.metrics().event(event);
        report::log(event);
        if event.concerns_owner() {
            // Without Kubernetes nobody listens.
            let _ = engine.notices().send(event.clone());
        }
    }
    // The records go first, so that the history never shows a change that a crash would lose.
    drop(engine.commit());
    engine.store().submit(Batch::of_events(events));
    engine.store().flush()
}

pub fn report_commit(engine: &Engine, report: CommitReport) {
    match report {
        CommitReport::Failed { error, is_first } => {
            engine.metrics().store_error();
            if is_first {
                tracing::error!(%error, "cannot write the database; enforcement goes on, but a restart would lose what changes now");
            }
        }
        CommitReport::Recovered => {
            let message = "the database works again; events from meanwhile are only in the log";
            engine.warn(Name::default(), message.into());
        }
    }
}
