//! The systemd thread. It copies a cgroup's values to its unit's properties, so that systemd does
//! not put old values back when it rewrites the files.
//!
//! A repair never waits for systemd, unless it is for the very cgroup that is being synced.

use std::{io, path::PathBuf, sync::Arc, thread};

use cgwarden_model::{
    identity::{ManagedId, Name},
    setting::{File, systemd},
};

use super::{handle::Engine, state::State, write};
use crate::{
    cgroup::{
        ManagedDir, has_mounted_devices,
        systemd::{Error, Systemd, Unit},
    },
    plan::{self, Purpose, WritePolicy, write_policy},
};

pub fn spawn(engine: Engine, sockets: Vec<PathBuf>) -> io::Result<()> {
    let mut client = Systemd::new(sockets)?;
    let run = move || {
        let wakeup = engine.read(|state| state.systemd.wakeup());
        loop {
            wakeup.wait();
            while let Some(id) = engine.update(|state, _| state.systemd.take_next()) {
                if let Some(dir) = engine.read(|state| dir_to_sync(state, &id)) {
                    let result = sync(&engine, &mut client, &id, dir);
                    report(&engine, &id, result);
                }
            }
            client.rest();
        }
    };
    thread::Builder::new().name("cgwarden-dbus".into()).spawn(run).map(drop)
}

/// Returns the cgroup's directory if its sync is due and allowed.
fn dir_to_sync(
    State { ledger, context, locations, schedule, systemd, .. }: &State,
    id: &ManagedId,
) -> Option<ManagedDir> {
    let (managed, dirs) = (ledger.get(id)?, locations.dirs(id));
    let policy = write_policy(context.mode(), managed.cgroup().is_paused(), Purpose::SystemdSync);
    let may_sync = policy == WritePolicy::Allowed && !schedule.is_stopping();
    if may_sync && systemd.is_due(managed, dirs) { dirs.first().cloned() } else { None }
}

fn sync(
    engine: &Engine,
    client: &mut Systemd,
    id: &ManagedId,
    dir: ManagedDir,
) -> Result<(), Error> {
    let unit = Systemd::unit_of(&dir).ok_or(Error::NoUnit)?;
    // The properties are read before the files, so that a resize in between is not undone.
    let Unit { properties, ends_on_oom } = client.describe(unit)?;
    let node = engine.update(|state, _| {
        note_oom_policy(state, id, ends_on_oom);
        // A reconcile that is under way queues the sync again when it ends.
        let is_free = dir_to_sync(state, id).is_some() && state.schedule.reserve(id);
        state.systemd.set_in_flight(is_free.then(|| id.clone()));
        is_free.then(|| Arc::clone(state.context.node()))
    });
    let Some(node) = node else { return Ok(()) };

    let tree = engine.tree();
    let before = tree.values(&dir, systemd::rewritten(&node));
    let changes = systemd::changes(&before, &properties, node.page_size);
    let mut result = Ok(());
    let would_lose_devices = || match id {
        ManagedId::Tier(_) | ManagedId::Pod(_) => false,
        ManagedId::Container(_) => has_mounted_devices(tree.processes(&dir)),
    };
    if !changes.is_empty() && !would_lose_devices() {
        result = client.set(unit, changes);
        let after = tree.values(&dir, before.keys().cloned());
        let steps = plan::undo_systemd_rewrite(id, &before, &after, &node);
        // If a claim is on a file, a refusal shows in the next reconcile.
        write::write(tree, &[dir], &steps, || {});
    }

    engine.update(|state, now| {
        state.systemd.set_in_flight(None);
        state.schedule.finish(id, now);
        if result.is_ok() {
            note_synced(state, id);
        }
    });
    result
}

fn note_oom_policy(State { ledger, schedule, .. }: &mut State, id: &ManagedId, ends_on_oom: bool) {
    if let Some(mut cgroup) = ledger.edit_cgroup(id)
        && cgroup.unit_ends_on_oom.replace(ends_on_oom).is_none()
        && ends_on_oom
        && cgroup.manages(File::OomGroup)
    {
        schedule.enqueue(id).all = true;
    }
}

fn note_synced(state: &mut State, id: &ManagedId) {
    if let Some(mut cgroup) = state.ledger.edit_cgroup(id) {
        cgroup.systemd_pending.set(false);
    }
}

/// Updates the metric, and after a failure sets the timer for the retry and warns once.
fn report(engine: &Engine, id: &ManagedId, result: Result<(), Error>) {
    engine.metrics().connected("systemd", matches!(result, Ok(()) | Err(Error::NoUnit)));
    engine.update(|state, now| match result {
        Ok(()) => state.systemd.note_success(),
        // The directory is only named like a unit, so systemd never rewrites it.
        Err(Error::NoUnit) => {
            note_oom_policy(state, id, false);
            note_synced(state, id);
            state.systemd.note_success();
        }
        Err(error) => {
            if state.systemd.note_failure(&mut state.schedule, now) {
                let message = format!(
                    "cannot set a unit's properties, so systemd may put old values back until they are repaired: {error}"
                );
                state.journal.warn(Name::default(), message);
            }
        }
    });
}
