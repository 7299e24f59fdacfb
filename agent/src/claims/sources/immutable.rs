//! The claims that a container's immutable files had when they were fixed. They last for the
//! container's life, even if their manager withdraws them.

use cgwarden_model::policy::Rule;

use crate::claims::claim::{Claim, Claimed, Claims, Inputs};

pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    let immutable = match inputs.cgroup {
        Claimed::Pod { .. } => return,
        Claimed::Container { immutable, .. } => immutable,
    };
    for (key, manager, value) in immutable.iter().flat_map(|file| &file.claims) {
        let claim = Claim::for_rule(manager.clone(), Rule::Fixed(value.clone()), inputs.context);
        claims.add(key.clone(), claim);
    }
}
