//! The claims that a container's immutable files had when they were fixed. They last for the
//! container's life, even if their manager withdraws them.

use cgwarden_model::policy::Rule;

use crate::claims::claim::{Claim, Claimed, Claims, Inputs};

pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    let immutable = match inputs.cgroup {
        Claimed::Pod { .. } => return,
        Claimed::Container { immutable, .. } => immutable,
    };
    for file in immutable {
        for (key, manager, value) in &file.claims {
            // Kubelet may have given some of the CPUs to another pod since.
            let rule = match value.ids() {
                Some(ids) => Rule::Ids { ids: ids.clone(), r#override: file.overrides },
                None => Rule::Fixed(value.clone()),
            };
            claims.add(key.clone(), Claim::for_rule(manager.clone(), rule, inputs.context));
        }
    }
}
