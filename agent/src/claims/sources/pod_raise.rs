//! The claims on a pod's limits that are derived from operators' claims on its containers.

use cgwarden_model::policy::Rule;

use crate::claims::claim::{Claim, Claimed, Claims, Inputs};

/// Raises a pod's limits by what its containers gain through `set --with-pod`.
pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    match inputs.cgroup {
        Claimed::Pod { .. } => {
            for (manager, key, value) in inputs.operators.raised_pod_limits() {
                let claim = Claim::for_rule(manager, Rule::Fixed(value), inputs.context);
                claims.add(key.clone(), claim);
            }
        }
        Claimed::Container { .. } => {}
    }
}
