//! The claims that a pod makes on its containers with `set.cgwarden.io` annotations.

use cgwarden_model::{
    policy::{Manager, Rule},
    setting::State,
};

use crate::claims::claim::{Claim, Claimed, Claims, Inputs, Request};

/// An annotation only counts if a policy allows it. It is audited if all such policies are.
pub fn claims(Inputs { context, subject, cgroup, .. }: &Inputs<'_>, claims: &mut Claims) {
    let name = match cgroup {
        Claimed::Pod { .. } => return,
        Claimed::Container { name, .. } => name,
    };
    for (key, rule) in subject.annotations.rules(name) {
        let allowing =
            context.selecting(subject).filter(|policy| policy.allows_annotation(key.file));
        let (rule, is_audited) = match allowing.map(|policy| context.audits(policy)).min() {
            Some(is_audited) => (rule, is_audited),
            None => (
                Rule::Impossible(State::Refused.because("no policy allows this annotation")),
                false,
            ),
        };
        claims
            .add(key, Claim { is_audited, ..Claim::new(Manager::Annotation, Request::Rule(rule)) });
    }
}
