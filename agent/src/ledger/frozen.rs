//! Settings that a policy has made immutable.

use std::sync::Arc;

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, State, Status, Value},
};
use serde::{Deserialize, Serialize};

use super::Wanted;

/// The claims that one file had when it became immutable. It keeps them for the container's life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frozen {
    pub file: Key,
    policy: Arc<str>,
    /// Empty if only the runtime had it, or nobody.
    pub claims: Vec<(Key, Manager, Value)>,
}

impl Frozen {
    /// `None` while a claim on the file is still to be resolved.
    pub fn new(file: File, policy: &Arc<str>, claims: &Wanted) -> Option<Self> {
        let wants = || claims.iter().filter(|(key, _)| key.file == file);
        let is_open = wants().any(|(_, want)| {
            want.unmet.as_ref().is_some_and(|unmet| unmet.status.state == State::Unresolved)
        });
        let ours = wants().filter_map(|(key, want)| {
            let claim = want.claim.as_ref().filter(|claim| claim.manager != Manager::Runtime)?;
            Some((key.clone(), claim.manager.clone(), claim.value.clone()))
        });
        (!is_open).then(|| Self {
            file: file.into(),
            policy: Arc::clone(policy),
            claims: ours.collect(),
        })
    }

    /// Equality is strict, so a setting that nobody had cannot be given its default either.
    /// `runtime` is the runtime's value, which may be claimed as well.
    pub fn check(
        all: &[Self],
        key: &Key,
        value: &Value,
        runtime: Option<&Value>,
    ) -> Result<(), Status> {
        let Some(frozen) = all.iter().find(|frozen| frozen.file.file == key.file) else {
            return Ok(());
        };
        let kept = frozen.claims.iter().find(|(kept, ..)| kept == key).map(|(.., value)| value);
        if kept.or(runtime) == Some(value) {
            return Ok(());
        }
        let policy = &frozen.policy;
        Err(State::Refused
            .because(format!("policy/{policy} made it immutable for this container's life")))
    }
}
