//! Takes back what must not outlast the agent, before a clean stop.
//!
//! Nothing would end a boost, and a pod's derived burst and idle would make kubelet's resize fail.

use std::{thread, time::Duration};

use cgwarden_model::{
    identity::{ManagedId, PodUid},
    setting::{self, Controller},
};

use super::{Engine, state::State, status};
use crate::ledger::{Ledger, Pod};

/// With the time for the disk, this stays within the chart's termination grace period.
const TIMEOUT: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(10);

/// Blocks until the values are back and systemd has them, or for [`TIMEOUT`].
pub(super) fn withdraw(engine: &Engine) {
    let ids: Vec<ManagedId> = engine.update(|state, now| {
        state.context.begin_stop();
        let pods = state.ledger.pods().filter(|pod| has_temporary_values(&state.ledger, pod));
        let pods: Vec<PodUid> = pods.map(|pod| pod.uid.clone()).collect();
        let ids: Vec<_> = pods.iter().flat_map(|uid| state.ledger.ids_in_pod(uid)).collect();
        state.resolver(now).resolve_each(&ids, "the agent stopped");
        ids
    });
    let deadline = engine.clock().now() + TIMEOUT;
    while engine.read(|state| ids.iter().any(|id| is_under_way(state, id))) {
        if engine.clock().now() >= deadline {
            return tracing::warn!("not every boost and derived value could be taken back in time");
        }
        thread::sleep(POLL);
    }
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
