//! The claims of the policies that select a cgroup.

use crate::claims::claim::{Claim, Claims, Inputs, Request};

/// Adds the policies' claims by falling priority. Among equal priorities, the later name wins.
pub fn claims(Inputs { context, subject, .. }: &Inputs<'_>, claims: &mut Claims) {
    for policy in context.selecting(subject).rev() {
        for (key, rule) in policy.rules(subject, context.node()) {
            let claim = Claim {
                is_audited: context.audits(policy),
                force: policy.forces(),
                with_pod: policy.with_pod,
                on_stall: policy.on_stall,
                priority: Some(policy.priority),
                ..Claim::new(policy.manager(), Request::Rule(rule))
            };
            claims.add(key, claim);
        }
    }
}
