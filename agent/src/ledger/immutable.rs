//! Settings that a policy has made immutable.

use std::sync::Arc;

use cgwarden_model::{
    policy::Manager,
    setting::{File, Key, Settings, State, Status, Value},
};

use super::desired::DesiredSettings;

/// The claims that one file had when it became immutable. It keeps them for the container's life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Immutable {
    pub file: Key,
    /// The policy that made the file immutable.
    pub policy: Arc<str>,
    /// This is empty if only the runtime claimed the file, or nobody did.
    pub claims: Vec<(Key, Manager, Value)>,
    /// Whether a cpuset went beyond kubelet's. Any other follows when kubelet narrows its own.
    pub overrides: bool,
}

impl Immutable {
    /// Fixes the winning claims on a file. Returns `None` while one of them is still unresolved.
    pub fn new(
        file: File,
        policy: &Arc<str>,
        claims: &DesiredSettings,
        runtime: &Settings,
    ) -> Option<Self> {
        let of_file = || claims.iter().filter(|(key, _)| key.file == file);
        let is_unresolved = of_file().any(|(_, desired)| {
            desired.unmet.as_ref().is_some_and(|unmet| unmet.status.state == State::Unresolved)
        });
        let ours = of_file().filter_map(|(key, desired)| {
            let claim =
                desired.winner.as_ref().filter(|claim| claim.manager != Manager::Runtime)?;
            Some((key.clone(), claim.manager.clone(), claim.value.clone()))
        });
        let claims: Vec<_> = ours.collect();
        let overrides = claims.iter().any(|(key, _, value)| {
            let given = runtime.get(key).and_then(Value::ids).filter(|given| !given.is_empty());
            value.ids().zip(given).is_some_and(|(fixed, given)| !fixed.is_subset(given))
        });
        (!is_unresolved).then(|| Self {
            file: file.into(),
            policy: Arc::clone(policy),
            claims,
            overrides,
        })
    }

    /// Refuses a value that differs from the one that was fixed. A setting that nobody claimed
    /// cannot be given its default either, but it may be claimed at the runtime's value.
    pub fn check(
        all: &[Self],
        key: &Key,
        value: &Value,
        runtime: Option<&Value>,
    ) -> Result<(), Status> {
        let Some(immutable) = all.iter().find(|immutable| immutable.file.file == key.file) else {
            return Ok(());
        };
        let kept = immutable.claims.iter().find(|(kept, ..)| kept == key).map(|(.., value)| value);
        let narrowed = match (kept.and_then(Value::ids), runtime.and_then(Value::ids)) {
            (Some(kept), Some(given)) if !immutable.overrides => Some(kept.intersection(given)),
            _ => None,
        };
        if kept.or(runtime) == Some(value) || narrowed.is_some_and(|ids| value.ids() == Some(&ids))
        {
            return Ok(());
        }
        let policy = &immutable.policy;
        Err(State::Refused
            .because(format!("policy/{policy} made it immutable for this container's life")))
    }
}
