//! `onForeignWrite: Deny`: tells the kernel which files to protect from whom, and reports its denials.

use std::time::Duration;

use cgwarden_model::{
    event::Detail,
    identity::{ManagedId, Name, Writer},
    setting::File,
};

use super::{
    handle::Engine,
    state::{DenialChange, State, TimerKey},
};
use crate::{cgroup::writer_marks, clock::Time};

/// After a denial, the cgroups of kubelet and the runtime are looked for again this much later.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Tells the kernel of the files that have come to be denied, or have ceased to be.
pub fn update_files(engine: &Engine) {
    let mut observer = engine.lock_observer();
    let changes = engine.update(|state, _| state.denials.take_changes());
    let Some(denier) = observer.denier() else { return };
    for DenialChange { cgroup, file, is_denied } in changes {
        if engine.tree().hierarchy_id(file.controller()) != Some(cgroup.hierarchy) {
            continue;
        }
        for name in file.names_that_write() {
            if let Err(error) = denier.set_denied(cgroup, &name, is_denied) {
                let message =
                    format!("cannot deny writes to a {name}, so they are repaired: {error}");
                engine.warn(Name::default(), message);
            }
        }
    }
}

/// Has [`update_program`] run, unless the program is neither asked for nor in use.
pub fn look_again(state: &mut State, now: Time) {
    if state.denials.outcome().is_some() || state.context.denying().next().is_some() {
        state.schedule.set_timer_by(TimerKey::UpdateDenial, now);
    }
}

/// Attaches the LSM program if a policy asks for it and every writer that must be let through is
/// known, and otherwise detaches it.
pub fn update_program(engine: &Engine) {
    let _search = engine.lock_writer_search();
    let is_asked_for = || engine.read(|state| state.context.denying().next().is_some());
    let marks = is_asked_for().then(|| {
        let (above_pods, peers) =
            engine.read(|state| (state.locations.above_pods(), state.context.connections()));
        writer_marks(engine.tree(), &above_pods, peers.nri || peers.cri || peers.kubernetes)
    });
    let mut observer = engine.lock_observer();
    // If the policies have changed meanwhile, a later job follows them.
    if marks.is_some() != is_asked_for() {
        return;
    }
    let outcome = marks.map(|marks| {
        let denier = observer.denier().ok_or("the agent does not use eBPF")?;
        denier.start(marks?, &|| engine.tree().write_nothing())
    });
    if outcome != Some(Ok(()))
        && let Some(denier) = observer.denier()
    {
        denier.stop();
    }
    engine.update(|State { context, denials, journal, .. }, _| {
        if denials.set_outcome(outcome.clone())
            && let Some(Err(reason)) = outcome
        {
            for policy in context.denying() {
                let message = format!(
                    "policy {} says onForeignWrite: Deny, but foreign writes are only repaired: {reason}",
                    policy.name
                );
                journal.warn(Name::default(), message);
            }
        }
    });
    engine.changes().for_report.notify_one();
}

/// Reports that the kernel has denied `count` writes to the file `name` of a cgroup.
pub fn report(
    State { ledger, journal, schedule, .. }: &mut State,
    id: &ManagedId,
    (name, count): (&str, u64),
    writer: Option<Writer>,
    now: Time,
) {
    let (Some(file), Some(cgroup)) = (File::written_through(name), ledger.cgroup(id)) else {
        return;
    };
    let kept = cgroup.desired().iter().filter(|(key, _)| key.file == file);
    let lines: Vec<_> = kept
        .filter_map(|(key, desired)| Some(key.print(desired.value()?, ledger.curve())))
        .collect();
    // The hook does not see the bytes, and the file still has its value.
    let (file, wanted, found) = (file.to_string(), lines.join("\n"), lines.join("\n"));
    // The writer may be a kubelet or a runtime that somebody has just started from a login session.
    if writer.as_ref().is_none_or(|writer| !writer.cgroup.contains("kubepods")) {
        schedule.set_timer_by(TimerKey::UpdateDenial, now + LOOK_AGAIN);
    }
    let (action, reason, repair_time) = ("denied", None, None);
    let detail = Detail::Drift { file, wanted, found, action, reason, writer, count, repair_time };
    journal.report(ledger.name(id), detail);
}
