//! Ends pods and containers, and removes the empty cgroups that the runtime leaves behind.

use std::time::Duration;

use cgwarden_model::{
    event::{Detail, Trigger},
    identity::{ContainerId, Level, ManagedId, Name, PodUid},
};

use super::{
    handle::Engine,
    observe, policies,
    state::{OomTracker, Schedule, State, TimerKey},
};
use crate::{
    cgroup::Tree,
    clock::Time,
    ledger::{Ledger, Leftover, Managed},
    plan::{Purpose, WritePolicy, write_policy},
};

/// Ends a pod and its containers. The pod's directory is kubelet's, and is never removed.
pub fn end_pod(engine: &Engine, uid: &PodUid, trigger: Trigger) {
    // The kernel's events are read first, so that each container's last OOM kills are known.
    observe::poll_then(engine, |state, now| {
        let Some(pod) = state.ledger.pod(uid) else { return };
        let (name, tier) = (Managed::Pod(pod).name(), Managed::Pod(pod).parent());
        for id in pod.containers.clone() {
            forget_container(state, &id, trigger, engine.config().linger, now);
        }
        if let Some(pod) = state.ledger.pod(uid) {
            state.rollouts.wake_if_affected(Managed::Pod(pod));
        }
        state.ledger.end_pod(uid);
        if let Some(tier) = tier {
            state.resolver(now).resolve(&tier, "a pod ended");
        }
        policies::release_unused_apps(&mut state.resolver(now));
        release(state, &ManagedId::Pod(uid.clone()), name, trigger);
    });
}

/// Ends a container. If its empty cgroup is left over, the runtime gets some time to remove it
/// before the agent does.
pub fn end_container(engine: &Engine, id: &ContainerId, is_left_over: bool, trigger: Trigger) {
    let config = engine.config();
    observe::poll_then(engine, |state, now| {
        if is_left_over
            && let Some((pod, container)) = state.ledger.container_with_pod(id)
            && let Some(pod_path) = pod.path.clone()
        {
            let (name, deadline) =
                (Managed::Container(pod, container).name(), now + config.gc_grace);
            state.ledger.leftovers.add(Leftover { id: id.clone(), pod_path, name, deadline });
            state.schedule.set_timer_by(TimerKey::Leftovers, deadline);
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
    let dirs = state.locations.dirs(&ManagedId::Container(id.clone()));
    state.oom.report_last_kills(id, dirs, &mut state.ledger, &mut state.schedule, now);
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
    State { locations, schedule, journal, stalls, repair_entries, denials, .. }: &mut State,
    id: &ManagedId,
    name: Name,
    trigger: Trigger,
) {
    locations.remove(id);
    repair_entries.remove(id);
    denials.remove(id);
    stalls.set_watch(id, None);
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
    for leftover in engine.read(|state| state.ledger.leftovers.due(engine.clock().now())) {
        let may_remove = engine.read(|State { ledger, context, .. }| {
            let pod = leftover.name.uid.as_ref().and_then(|uid| ledger.pod(uid));
            let level = Level::Container(leftover.name.container.as_deref().unwrap_or_default());
            let is_paused = pod.is_some_and(|pod| pod.is_paused(level));
            write_policy(context.mode(), is_paused, Purpose::RemoveLeftover) == WritePolicy::Allowed
        });
        let detail = if may_remove { remove(engine.tree(), &leftover) } else { None };
        engine.update(|state, _| {
            state.ledger.leftovers.remove(&leftover.id);
            if let Some(detail) = detail {
                state.journal.report(leftover.name, detail);
            }
        });
    }
    engine.update(|State { ledger, schedule, .. }, _| {
        schedule.set_timer(TimerKey::Leftovers, ledger.leftovers.next_deadline())
    });
}

/// Returns what there is to report, which is nothing if the runtime has removed the cgroup.
fn remove(tree: &Tree, Leftover { id, pod_path, .. }: &Leftover) -> Option<Detail> {
    let dir = tree.find_container(pod_path, id, "").into_iter().next()?;
    match tree.remove(&dir) {
        Ok(false) => None,
        Ok(true) => Some(Detail::Leftover { cgroup: dir.to_string() }),
        Err(errno) => {
            let message = format!("cannot remove the leftover cgroup {dir}: {}", errno.desc());
            Some(Detail::Warning { message })
        }
    }
}
