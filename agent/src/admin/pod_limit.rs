//! Checks an operator's claim on a container against the limit of the container's pod.

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Limit, Node, Quantity, Settings, Value, v1},
};

use super::error::AdminError;
use crate::{
    claims,
    ledger::{Container, OperatorClaim, OperatorClaims, Pod, amount_of},
};

/// Returns this node's files that hold the pod's limit for a setting, or none if it is not such a limit.
pub fn files_of_limit(key: &Key, node: &Node) -> Vec<Key> {
    if claims::is_pod_limit(key.file, node) {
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
    if with_pod && key.file == File::CpuIdle {
        claim.pod_raise = Some(Limit::At(0));
    }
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
    } else if asked > room.max(derived_limit(pod, key, node)) {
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

/// Returns the limit to which a policy's `withPod` has raised the pod, or 0.
fn derived_limit(pod: &Pod, key: &Key, node: &Node) -> Limit {
    let files = files_of_limit(key, node);
    let desired = files.first().and_then(|key| pod.cgroup.desired().get(key));
    let raised = desired.filter(|desired| desired.is_won_by(&Manager::Derived));
    raised.map_or(Limit::At(0), |desired| amount_of(desired.value()))
}

/// Returns the limit that the pod has, or is going back to, when no claim raises it.
fn pod_limit(pod: &Pod, key: &Key, pod_files: &Settings, node: &Node) -> Option<Value> {
    if files_of_limit(key, node).is_empty() {
        return None;
    }
    let value_of = |file: File| {
        let key = key.in_file(file);
        let stack = pod.cgroup.desired().get(&key).into_iter().flat_map(|desired| &desired.stack);
        let mut claims = stack.filter(|(manager, _)| *manager != Manager::Derived);
        let value = (claims.find_map(|(_, value)| value.as_ref()))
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
