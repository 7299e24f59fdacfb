//! Begins boosts, and ends them at the events that `claims/boost.rs` cannot see in the ledger.

use cgwarden_model::{
    identity::{ContainerId, ManagedId, PodUid},
    policy::Manager,
    setting::{File, v1},
};

use super::state::{State, object_of};
use crate::{
    claims::boost::{self, RateLimited},
    clock::Time,
    ledger::{Container, Managed},
};

/// Boosts a container that is starting. Resolve it afterwards.
pub(super) fn start(
    State { ledger, context, journal, .. }: &mut State,
    id: &ContainerId,
    now: Time,
) {
    if let Err(RateLimited) = boost::start(ledger, context, id, now) {
        let name = ledger.name(&ManagedId::Container(id.clone()));
        journal.warn(
            name,
            "this start is not boosted, because the container restarts too often".into(),
        );
    }
}

/// Ends the boosts of the containers that are ready, and all of them if the pod is being resized.
pub(super) fn follow_pod_object(state: &mut State, uid: &PodUid, now: Time) {
    let Some(pod) = state.ledger.pod(uid) else { return };
    let Some(object) = object_of(pod, &state.pod_objects) else { return };
    if pod.is_resized_in(object) || object.is_resizing {
        return end_for_resize(state, uid, now);
    }
    let ready = state.ledger.containers_of(pod).filter(|container| {
        object.ready.iter().any(|ready| ready.id == container.id)
            && boost::ends_when_ready(&state.context, pod, container)
    });
    let ready: Vec<_> = ready.map(|container| container.id.clone()).collect();
    end(state, uid, |container| ready.contains(&container.id), "the container is ready", now);
}

pub(super) fn end_for_resize(state: &mut State, uid: &PodUid, now: Time) {
    end(state, uid, |_| true, "a resize ended the boost", now);
}

/// Ends the boosts in a cgroup's pod that have not been written yet, because the store has failed.
/// After a crash, nothing would end a boost whose deadline is not stored.
pub(super) fn cancel_unwritten(state: &mut State, id: &ManagedId, now: Time) {
    let Some(pod) = state.ledger.get(id).and_then(Managed::pod) else { return };
    let (uid, key) = (pod.uid.clone(), v1::files(File::CpuMax, state.context.node())[0].into());
    let is_unwritten = |container: &Container| {
        container.cgroup.desired().get(&key).is_some_and(|desired| {
            desired.is_won_by(&Manager::Boost)
                && container.cgroup.known(&key).last_verified.as_ref() != desired.value()
        })
    };
    for id in end(state, &uid, is_unwritten, "the boost could not be stored", now) {
        let message = "this start is not boosted, because the boost's deadline could not be stored";
        state.journal.warn(state.ledger.name(&ManagedId::Container(id)), message.into());
    }
}

/// Ends the boosts of some of a pod's containers, and returns their ids.
fn end(
    state: &mut State,
    uid: &PodUid,
    which: impl Fn(&Container) -> bool,
    cause: &str,
    now: Time,
) -> Vec<ContainerId> {
    let containers =
        state.ledger.pod(uid).into_iter().flat_map(|pod| state.ledger.containers_of(pod));
    let boosted = containers.filter(|container| container.boost.is_some() && which(container));
    let ids: Vec<_> = boosted.map(|container| container.id.clone()).collect();
    for id in &ids {
        if let Some(container) = state.ledger.edit_container(id) {
            container.boost = None;
        }
        state.resolver(now).resolve(&ManagedId::Container(id.clone()), cause);
    }
    ids
}
