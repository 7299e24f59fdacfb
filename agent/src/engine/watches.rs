//! Keeps the observer's watches up to date.

use std::{io, time::Duration};

use cgwarden_model::{event::Trigger, identity::ManagedId};

use super::{
    handle::Engine,
    observe::apply,
    state::{State, TimerKey, WatchChange},
};
use crate::{cgroup::WatchTarget, observer::Observer};

/// How often a watch that could not be added is tried again.
const WATCH_RETRY: Duration = Duration::from_secs(2);

/// Tells the observer of the directories that have been found or lost since the last call.
pub fn update_watches(engine: &Engine) {
    let mut observer = engine.lock_observer();
    for change in engine.update(|state, _| state.locations.take_watch_changes()) {
        match change {
            WatchChange::Remove(cgroup) => observer.unwatch(cgroup),
            WatchChange::Add(owner, target) => {
                if let Err(error) = watch(engine, &mut **observer, owner.clone(), target.clone()) {
                    let path = target.path.display();
                    let message = format!(
                        "cannot watch {path}, so its drift waits until a later try works: {error}"
                    );
                    let name = owner.map(|id| engine.read(|state| state.ledger.name(&id)));
                    engine.warn(name.unwrap_or_default(), message);
                }
            }
            WatchChange::Retry(owner, target) => {
                // What happened without the watch has gone unseen.
                if watch(engine, &mut **observer, owner.clone(), target).is_ok() {
                    engine.update(|State { ledger, schedule, .. }, _| match owner {
                        Some(id) => schedule.rescan_one(&id, Trigger::Sweep),
                        None => schedule.rescan(ledger, Trigger::Sweep),
                    });
                }
            }
        }
    }
    let earlier = observer.take_earlier_writes();
    if !earlier.is_empty() {
        engine.update(|state, now| earlier.into_iter().for_each(|event| apply(state, event, now)));
    }
}

/// Adds a watch, or has it tried again later. A directory that is gone needs none.
fn watch(
    engine: &Engine,
    observer: &mut dyn Observer,
    owner: Option<ManagedId>,
    target: WatchTarget,
) -> io::Result<()> {
    match observer.watch(target.id, &target.path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            engine.update(|State { locations, schedule, .. }, now| {
                locations.note_failed_watch(owner, target);
                schedule.set_timer_by(TimerKey::RetryWatches, now + WATCH_RETRY);
            });
            Err(error)
        }
        _ => Ok(()),
    }
}
