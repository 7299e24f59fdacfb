//! Accepts values that a reconcile has found as those of kubelet, the runtime or the administrator.

use cgwarden_model::{
    identity::ManagedId,
    setting::{Key, Value, v1},
};

use crate::{ledger::Ledger, plan::Observed};

const MISSED_RESIZE: &str = "a resize that no hook told of";

/// Enters the values in the ledger, and returns the cause for the changes that follow from them. A
/// container's values have cgroup v2 names, and the others have the names of this node's files.
pub fn adopt(
    ledger: &mut Ledger,
    id: &ManagedId,
    values: Vec<(Key, Value)>,
    observed: &Observed,
) -> &'static str {
    match id {
        ManagedId::Container(id) => {
            if let Some(container) = ledger.edit_container(id) {
                container.runtime.merge_requested(values);
            }
            MISSED_RESIZE
        }
        ManagedId::Pod(uid) => {
            let found = |file| observed.found(&Key::from(file)).cloned();
            let limits = values.iter().flat_map(|(key, _)| v1::to_v2(key, found));
            if let Some(pod) = ledger.edit_pod(uid) {
                for (key, value) in limits {
                    pod.operators
                        .pod_limits
                        .entry(key)
                        .and_modify(|limit| *limit = value.or(limit));
                }
            }
            let had_baseline = set_baselines(ledger, id, values);
            if had_baseline { MISSED_RESIZE } else { "a container needs more than the pod's limit" }
        }
        ManagedId::Tier(_) => {
            set_baselines(ledger, id, values);
            "another process set the tier's own value"
        }
    }
}

/// Returns whether any of the settings had a baseline before.
fn set_baselines(ledger: &mut Ledger, id: &ManagedId, values: Vec<(Key, Value)>) -> bool {
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return false };
    let mut had_baseline = false;
    for (key, value) in values {
        cgroup.edit_known(&key, |known| {
            had_baseline |= known.baseline.is_some();
            (known.last_verified, known.baseline) = (Some(value.clone()), Some(value));
        });
    }
    had_baseline
}
