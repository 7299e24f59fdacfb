//! The claims that operators make with `cgwarden set` and `cgwarden apply`.

use cgwarden_model::{
    policy::{OnStall, Rule},
    setting::File,
};

use crate::claims::claim::{Claim, Claims, Inputs};

pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    for made in inputs.operators.on(inputs.subject.level) {
        let claim =
            Claim::for_rule(made.manager(), Rule::Fixed(made.value.clone()), inputs.context);
        // `pod_raise.rs` raises the pod for an operator's limit.
        let with_pod = made.key.file == File::CpuIdle && made.pod_raise.is_some();
        let claim = Claim { expires: made.until, with_pod, on_stall: OnStall::Report, ..claim };
        claims.add(made.key.clone(), claim);
    }
}
