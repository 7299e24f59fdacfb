//! The claims that operators make with `cgwarden set` and `cgwarden apply`.

use cgwarden_model::policy::Rule;

use crate::claims::claim::{Claim, Claims, Inputs};

pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    for made in inputs.operators.on(inputs.subject.level) {
        let claim =
            Claim::for_rule(made.manager(), Rule::Fixed(made.value.clone()), inputs.context);
        claims.add(made.key.clone(), Claim { expires: made.until, ..claim });
    }
}
