//! Stores state, and logs, counts and stores events.

use std::{
    io,
    sync::{Arc, PoisonError},
    thread,
};

use cgwarden_model::{event::Event, identity::Name};

use super::Shared;
use crate::store::Batch;

/// About two megabytes of log. The first commit after a checkpoint syncs, and may be a hook's.
const COMMITS_PER_CHECKPOINT: u32 = 200;

pub fn spawn(shared: Arc<Shared>) -> io::Result<()> {
    thread::Builder::new().name("cgwarden-scribe".into()).spawn(move || run(&shared)).map(drop)
}

fn run(shared: &Shared) {
    loop {
        let core = shared.core.lock().unwrap_or_else(PoisonError::into_inner);
        let woken =
            shared.scribe_bell.wait_while(core, |core| !core.needs_scribe() && !core.stopping);
        let mut core = woken.unwrap_or_else(PoisonError::into_inner);
        if core.stopping {
            return;
        }
        let needs_checkpoint = core.commits >= COMMITS_PER_CHECKPOINT;
        if needs_checkpoint {
            core.commits = 0;
        }
        core.scribe_called = false;
        let waits = core.queue.take_waits();
        drop(core);
        shared.metrics.waits(waits);

        shared.tell_events();
        shared.metrics.tidy();
        if needs_checkpoint && let Err(error) = shared.store.checkpoint() {
            tracing::debug!(%error, "a checkpoint failed");
        }
    }
}

impl Shared {
    /// Counts, logs and stores the waiting events, with whatever else is unsaved.
    pub(super) fn tell_events(&self) {
        let events = std::mem::take(&mut self.lock().outbox);
        // Counted first, so that whoever has seen an event finds it in the metrics.
        for event in &events {
            self.metrics.event(event);
            crate::report::log(event);
        }
        for event in events.iter().filter(|event| event.concerns_owner()) {
            // Without Kubernetes nobody listens.
            let _ = self.notices.send(event.clone());
        }
        self.commit(events);
    }

    /// Commits what is unsaved.
    pub(super) fn write_down(&self) {
        self.commit(Vec::new());
    }

    /// A failure does not stop anything.
    fn commit(&self, events: Vec<Event>) {
        let mut writer = self.store.writer();
        let mut batch = Batch::default();
        batch.events = events;
        {
            let mut core = self.lock();
            batch.add_ledger(&mut core.ledger);
            if std::mem::take(&mut core.meta_is_unsaved) {
                batch.add_catalog(&core.world.catalog, &core.world.cluster, core.asked_pause);
            }
        }
        if batch.is_empty() {
            return;
        }
        let committed = writer.commit(&batch);
        drop(writer);
        if !batch.events.is_empty() {
            self.history.send_replace(());
        }

        let mut core = self.lock();
        core.commits += 1;
        core.scribe_called |= core.commits == COMMITS_PER_CHECKPOINT;
        let was_failing = std::mem::replace(&mut core.store_is_failing, committed.is_err());
        match committed {
            Ok(()) if was_failing => core.warn(
                Name::default(),
                "the database works again; events from meanwhile are only in the log".into(),
            ),
            Ok(()) => {}
            Err(error) => {
                self.metrics.store_error();
                // They go with the next commit.
                batch.unit_ids().for_each(|id| core.ledger.mark_unsaved(id.clone()));
                core.meta_is_unsaved = true;
                if !was_failing {
                    tracing::error!(%error, "cannot write the database; enforcement goes on, but a restart would lose what changes now");
                }
            }
        }
    }
}
