//! The claims that a pod makes on its containers with `set.cgwarden.io` annotations.

use cgwarden_model::{
    policy::{Manager, Rule},
    setting::{File, State},
};

use crate::claims::claim::{Claim, Claimed, Claims, Inputs, Request};

/// An annotation only counts if a policy allows it. It is audited if all such policies are, and
/// otherwise has the `onStall` of the highest one that is not.
pub fn claims(Inputs { context, subject, cgroup, .. }: &Inputs<'_>, claims: &mut Claims) {
    let name = match cgroup {
        Claimed::Pod { .. } => return,
        Claimed::Container { name, .. } => name,
    };
    for (key, rule) in subject.annotations.rules(name) {
        let allowing =
            context.selecting(subject).filter(|policy| policy.allows_annotation(key.file));
        let claim = |rule| Claim::new(Manager::Annotation, Request::Rule(rule));
        let claim = match allowing.max_by_key(|policy| !context.audits(policy)) {
            Some(policy) => Claim {
                is_audited: context.audits(policy),
                // A pod's owner may make the pod idle, and never raise its limits.
                with_pod: policy.with_pod && key.file == File::CpuIdle,
                on_stall: policy.on_stall,
                ..claim(rule)
            },
            None => {
                claim(Rule::Impossible(State::Refused.because("no policy allows this annotation")))
            }
        };
        claims.add(key, claim);
    }
}
