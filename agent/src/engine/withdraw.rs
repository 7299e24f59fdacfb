//! Takes back what must not outlast the agent, before a clean stop.
//!
//! Nothing would end a boost, and a pod's derived burst and idle would make kubelet's resize fail.

use cgwarden_model::{
    identity::{ManagedId, PodUid},
    setting::{self, Controller},
};

use super::{Engine, state::State, status};
use crate::ledger::{Ledger, Pod};

/// Queues the reconciles that put the values back, and returns the cgroups that they concern.
pub(super) fn begin(engine: &Engine) -> Vec<ManagedId> {
    engine.update(|state, now| {
        state.context.begin_stop();
        let pods = state.ledger.pods().filter(|pod| has_temporary_values(&state.ledger, pod));
        let pods: Vec<PodUid> = pods.map(|pod| pod.uid.clone()).collect();
        let ids: Vec<_> = pods.iter().flat_map(|uid| state.ledger.ids_in_pod(uid)).collect();
        state.resolver(now).resolve_each(&ids, "the agent stopped");
        ids
    })
}

/// Whether the values of these cgroups are back, and systemd has them.
pub(super) fn is_done(engine: &Engine, ids: &[ManagedId]) -> bool {
    engine.read(|state| !ids.iter().any(|id| is_under_way(state, id)))
}

fn has_temporary_values(ledger: &Ledger, pod: &Pod) -> bool {
    let blocks_resize = pod
        .cgroup
        .desired()
        .iter()
        .any(|(key, desired)| key.file.is_idle_or_burst() && desired.is_derived());
    blocks_resize || ledger.containers_of(pod).any(|container| container.boost.is_some())
}

fn is_under_way(state: &State, id: &ManagedId) -> bool {
    let Some(managed) = state.ledger.get(id) else { return false };
    let (cgroup, dirs) = (managed.cgroup(), state.locations.dirs(id));
    let is_pending = status::of_files(state, id).iter().any(|(key, status)| {
        key.file.controller() == Controller::Cpu && status.state == setting::State::Pending
    });
    !dirs.is_empty() && (is_pending || !cgroup.is_paused() && state.systemd.is_due(managed, dirs))
}
