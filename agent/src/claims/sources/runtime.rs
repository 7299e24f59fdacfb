//! The values that kubelet asked the runtime for.

use cgwarden_model::{policy::Manager, setting::File};

use crate::claims::claim::{Claim, Claimed, Claims, Inputs, Request};

pub fn claims(inputs: &Inputs<'_>, claims: &mut Claims) {
    let runtime = match inputs.cgroup {
        // Kubelet writes a pod's own cgroup itself, and no hook gives its values.
        Claimed::Pod { .. } => return,
        Claimed::Container { runtime, .. } => runtime,
    };
    for (name, reason) in &runtime.refusals {
        if let Ok(file) = File::unified(name) {
            let request = Request::RuntimeRefusal(reason.clone());
            claims.add(file.into(), Claim::new(Manager::Runtime, request));
        }
    }
    for (key, value) in &runtime.requested {
        claims.add(key.clone(), Claim::new(Manager::Runtime, Request::RuntimeValue(value.clone())));
    }
}
