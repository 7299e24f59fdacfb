//! The claims on a pod's limits that follow from operators' claims on its containers.

use cgwarden_model::policy::Rule;

use super::derived;
use crate::claims::claim::{Claim, Claimed, Claims, Inputs};

/// Raises a pod's limits by what its containers gain through `set --with-pod`, and through policies.
pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    let Claimed::Pod { members, .. } = &inputs.cgroup else { return };
    let raised = inputs.operators.raised_pod_limits(|key, own| derived::gain(members, key, own));
    for (manager, key, value) in raised {
        claims.add(key.clone(), Claim::for_rule(manager, Rule::Fixed(value), inputs.context));
    }
}
