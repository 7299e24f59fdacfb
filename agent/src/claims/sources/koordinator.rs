//! The claims of Koordinator's labels and annotations, with `--koordinator`.

use std::collections::BTreeMap;

use cgwarden_model::policy::{Manager, koordinator::Member};

use crate::{
    claims::claim::{Claim, Claimed, Claims, Inputs},
    ledger::{Container, Creation},
};

pub fn claims(Inputs { context, subject, cgroup, .. }: &Inputs<'_>, claims: &mut Claims) {
    let Some(koordinator) = context.koordinator(subject) else { return };
    let rules = match cgroup {
        Claimed::Pod { containers, creations } => {
            koordinator.pod_rules(&members(containers, creations), context.node())
        }
        Claimed::Container { name, runtime, .. } => {
            koordinator.container_rules(name, &runtime.requested, context.node())
        }
    };
    for (key, rule) in rules {
        claims.add(key, Claim::for_rule(Manager::Koordinator, rule, context));
    }
}

/// Returns one member for each name, because a container that is ending can overlap with its successor.
fn members<'a>(containers: &[&'a Container], creations: &'a [Creation]) -> Vec<Member<'a>> {
    let running = containers.iter().map(|container| (&container.name, &container.runtime));
    let coming = creations.iter().map(|creation| (&creation.name, &creation.runtime));
    let by_name: BTreeMap<_, _> = running.chain(coming).collect();
    by_name
        .into_iter()
        .map(|(name, runtime)| Member { name, runtime: &runtime.requested })
        .collect()
}
