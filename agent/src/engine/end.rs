//! Ends pods and containers, and removes the empty cgroups that the runtime leaves behind.

use std::time::Duration;

use cgwarden_model::{
    event::{Detail, Trigger},
    identity::{ContainerId, ManagedId, Name, PodUid},
};

use super::{
    handle::Engine,
    observe, policies,
    state::{OomTracker, Schedule, State, TimerKey},
};
use crate::{
    cgroup::ManagedDir,
    clock::Time,
    ledger::{Ledger, Managed},
    plan::{Purpose, WritePolicy, write_policy},
};

/// Ends a pod and its containers. The pod's directory is kubelet's, and is never removed.
pub fn end_pod(engine: &Engine, uid: &PodUid, trigger: Trigger) {
    // The kernel's events are read first, so that each container's last OOM kills are known.
    observe::poll_then(engine, |state, now| {
        let Some(pod) = state.ledger.pod(uid) else { return };
        let name = Managed::Pod(pod).name();
        for id in pod.containers.clone() {
            forget_container(state, &id, trigger, engine.config().linger, now);
        }
        if let Some(pod) = state.ledger.pod(uid) {
            state.rollouts.wake_if_affected(Managed::Pod(pod));
        }
        state.ledger.end_pod(uid);
        policies::release_unused_apps(&mut state.resolver(now));
        release(state, &ManagedId::Pod(uid.clone()), name, trigger);
    });
}

/// Ends a container. If its empty cgroup is still there as `leftover`, the runtime gets some time
/// to remove it before the agent does.
pub fn end_container(
    engine: &Engine,
    id: &ContainerId,
    leftover: Option<ManagedDir>,
    trigger: Trigger,
) {
    let config = engine.config();
    observe::poll_then(engine, |state, now| {
        let may_remove = write_policy(state.context.mode(), false, Purpose::RemoveLeftover);
        if let (Some(dir), WritePolicy::Allowed) = (leftover, may_remove) {
            let name = state.ledger.name(&ManagedId::Container(id.clone()));
            state.gc.add(dir, name, now + config.gc_grace, &mut state.schedule);
        }
        forget_container(state, id, trigger, config.linger, now);
    });
}

fn forget_container(
    state: &mut State,
    id: &ContainerId,
    trigger: Trigger,
    linger: Duration,
    now: Time,
) {
    let dir = state.locations.dirs(&ManagedId::Container(id.clone())).first();
    state.oom.report_last_kills(id, dir, &mut state.ledger, &mut state.schedule, now);
    let Some(ended) = state.ledger.end_container(id, now + linger) else { return };
    let name = ended.name.clone();
    state.schedule.set_timer_by(TimerKey::ForgetEnded, now + linger);
    if let Some(uid) = &name.uid {
        state.resolver(now).resolve(&ManagedId::Pod(uid.clone()), "a container ended");
    }
    release(state, &ManagedId::Container(id.clone()), name, trigger);
}

/// Drops the watches and timers of a cgroup that has left the ledger, and reports its end.
fn release(
    State { locations, schedule, journal, .. }: &mut State,
    id: &ManagedId,
    name: Name,
    trigger: Trigger,
) {
    locations.remove(id);
    schedule.cancel_timers(id);
    journal.report(name, Detail::Collected { trigger });
}

/// Forgets the names and OOM metrics of the containers that ended long enough ago.
pub fn forget_ended(ledger: &mut Ledger, schedule: &mut Schedule, oom: &mut OomTracker, now: Time) {
    // This runs once a second at most, so containers that ended together are forgotten together.
    let next = ledger.forget_ended(now).map(|next| next.max(now + Duration::from_secs(1)));
    schedule.set_timer(TimerKey::ForgetEnded, next);
    oom.prune_series(ledger);
}

/// Removes the leftover cgroups whose grace period is over.
pub fn remove_leftovers(engine: &Engine) {
    for (dir, name) in engine.update(|state, now| state.gc.take_due(now, &mut state.schedule)) {
        match engine.tree().remove(&dir) {
            Ok(false) => {}
            Ok(true) => {
                let detail = Detail::Leftover { cgroup: dir.to_string() };
                engine.update(|state, _| state.journal.report(name, detail));
            }
            Err(errno) => engine
                .warn(name, format!("cannot remove the leftover cgroup {dir}: {}", errno.desc())),
        }
    }
}
