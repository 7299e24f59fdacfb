//! Checks an operator's claim on a container against the limit of the container's pod.

use cgwarden_model::setting::{File, Key, Limit, Node, Quantity, Settings, Value, v1};

use super::error::AdminError;
use crate::ledger::{Container, Desired, OperatorClaim, OperatorClaims, Pod, amount_of};

/// Returns this node's files that hold the pod's limit for a setting, or none if it is not such a limit.
pub fn files_of_limit(key: &Key, node: &Node) -> Vec<Key> {
    let is_limit = match key.file {
        File::CpuMax | File::MemoryMax | File::PidsMax | File::HugetlbMax(_) => true,
        // On v1 a pod's swap is not a limit of its own.
        File::SwapMax => !node.is_v1(key.file),
        _ => false,
    };
    if is_limit {
        v1::files(key.file, node).into_iter().map(|file| key.in_file(file)).collect()
    } else {
        Vec::new()
    }
}

/// Refuses a limit above the pod's, which would have no effect. With `with_pod`, the claim raises
/// the pod's limit instead. `pod_files` holds what was read of [`files_of_limit`].
pub fn fit_in_pod(
    claim: &mut OperatorClaim,
    with_pod: bool,
    operators: &mut OperatorClaims,
    (pod, container): (&Pod, &Container),
    pod_files: &Settings,
    node: &Node,
) -> Result<(), AdminError> {
    let key = &claim.key;
    let before_raises =
        if operators.raises_pod_limit(key) { operators.pod_limits.get(key).cloned() } else { None };
    let Some(limit) = before_raises.or_else(|| pod_limit(pod, key, pod_files, node)) else {
        return Ok(());
    };
    let (asked, room) = (amount_of(Some(&claim.value)), amount_of(Some(&limit)));
    if with_pod && room != Limit::Max {
        // The pod grows by what the container gains, so that its other containers keep their share.
        claim.pod_raise = asked.minus(amount_of(container.runtime.requested.get(key)).min(room));
        operators.pod_limits.insert(key.clone(), limit);
    } else if asked > room {
        let [asked, room] = [asked, room].map(|amount| match amount {
            Limit::At(quota) if key.file == File::CpuMax => format!("{}m", quota / 100),
            Limit::At(bytes) if key.file.holds_bytes() => Quantity::show_bytes(bytes),
            other => other.to_string(),
        });
        return Err(AdminError::Refused(format!(
            "{key}: {asked} is above the pod's {room}; --with-pod lifts that too"
        )));
    }
    Ok(())
}

/// Returns the limit that the pod has, or is going back to, when no claim raises it.
fn pod_limit(pod: &Pod, key: &Key, pod_files: &Settings, node: &Node) -> Option<Value> {
    if files_of_limit(key, node).is_empty() {
        return None;
    }
    let value_of = |file: File| {
        let key = key.in_file(file);
        let value = (pod.cgroup.desired().get(&key).and_then(Desired::value))
            .or(pod.cgroup.known(&key).baseline.as_ref())
            .or(pod_files.get(&key))?;
        // On v1 a claimed quota has its period with it.
        match value.bandwidth().and_then(|given| given.quota) {
            Some(quota) if file == File::CfsQuota => Some(Value::Limit(quota)),
            _ => Some(value.clone()),
        }
    };
    v1::value_from_files(key, node, value_of)
}
