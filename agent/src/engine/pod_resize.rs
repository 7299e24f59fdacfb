//! Makes way for kubelet's writes to a pod's cgroup, which no hook announces.
//!
//! The kernel refuses a weight while a cgroup is idle, and a quota below its burst. So a pod's idle
//! and burst are off in an update window that lasts until kubelet has tried again. Cgroup v1 also
//! refuses a quota below a child's, so a container's raised quota is set aside in the same way.

use cgwarden_model::{
    identity::{ManagedId, PodUid},
    setting::File,
};

use super::state::{Schedule, State, object_of};
use crate::{
    clock::Time,
    ledger::{Desired, Ledger, Managed, Window, WindowChange, WindowKind},
};

/// Whether the kernel can refuse a write to this file because of idle or burst.
pub(super) fn can_be_blocked(file: File) -> bool {
    matches!(file, File::CpuWeight | File::CpuShares | File::CpuMax | File::CfsQuota)
}

/// Turns off a pod's idle and burst until kubelet has resized it.
pub(super) fn expect(ledger: &mut Ledger, schedule: &mut Schedule, uid: &PodUid, now: Time) {
    let id = ManagedId::Pod(uid.clone());
    if open_window(ledger, &id, now) {
        schedule.enqueue(&id).all = true;
    } else if let Some(mut cgroup) = ledger.edit_cgroup(&id)
        && cgroup.desired().values().any(Desired::is_derived)
    {
        // Kubelet may write its own limit over a raised one, which is not drift.
        cgroup.change_window(WindowChange::Open(WindowKind::Update), now);
        schedule.enqueue(&id).all = true;
    }
    for id in ledger.get(&id).into_iter().flat_map(Managed::containers).collect::<Vec<_>>() {
        if let Some(mut cgroup) = ledger.edit_cgroup(&id)
            && cgroup.quota_before_raise().is_some()
        {
            cgroup.change_window(WindowChange::AwaitRetry, now);
            schedule.enqueue(&id).all = true;
        }
    }
}

/// Ends the windows of a pod and its containers soon, because a write to its weight or quota has passed.
pub(super) fn note_write(ledger: &mut Ledger, schedule: &mut Schedule, uid: &PodUid, now: Time) {
    for id in ledger.ids_in_pod(uid) {
        if let Some(mut cgroup) = ledger.edit_cgroup(&id)
            && cgroup.window().is_some_and(Window::awaits_retry)
        {
            cgroup.change_window(WindowChange::RetryPassed, now);
            schedule.enqueue(&id);
        }
    }
}

/// Keeps the window open for as long as the Pod object shows a resize. Call it before a reconcile.
pub(super) fn renew(
    State { ledger, pod_objects, .. }: &mut State,
    id: &ManagedId,
    now: Time,
) -> bool {
    let Some(Managed::Pod(pod)) = ledger.get(id) else { return false };
    object_of(pod, pod_objects).is_some_and(|object| object.is_resizing)
        && pod.cgroup.window().is_none_or(|window| window.until <= now)
        && open_window(ledger, id, now)
}

fn open_window(ledger: &mut Ledger, id: &ManagedId, now: Time) -> bool {
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return false };
    let blocks = cgroup.can_block_updates();
    if blocks {
        cgroup.change_window(WindowChange::AwaitRetry, now);
    }
    blocks
}
