//! The checks that every rule's value must pass: the floor of a KubeDirector role, and immutability.

use cgwarden_model::{
    policy::{Basis, Floor, Manager, Member, Role, Rule},
    setting::{Key, Settings, State, Status, Value},
};

use super::claim::{Claimed, Inputs};
use crate::ledger::{Immutable, RuntimeValues};

const UNCONFIRMED: &str =
    "the runtime's value may be this very rule's result, and the Pod spec has not settled that yet";

/// The filters for the claims on one cgroup.
pub struct Filters<'a> {
    floor: Option<Floor<'a>>,
    immutable: &'a [Immutable],
    /// The runtime's values, if the Pod spec may yet show that some are the agent's own edits.
    awaiting_pod_spec: Option<&'a RuntimeValues>,
}

impl<'a> Filters<'a> {
    /// `requested` holds the runtime's values that a floor is measured against.
    pub fn new(
        inputs: &Inputs<'a>,
        role: &Result<&'a Role, Status>,
        requested: &'a Settings,
    ) -> Self {
        let Inputs { context, subject, curve, .. } = *inputs;
        let (is_covered_by_role, immutable, runtime) = match inputs.cgroup {
            Claimed::Pod { .. } => (true, &[][..], None),
            Claimed::Container { name, runtime, immutable } => {
                (name == Member::CONTAINER, immutable, Some(runtime))
            }
        };
        let may_have_role =
            role.is_ok() || context.awaits_apps() && Member::of(subject.labels).is_some();
        let floor = (is_covered_by_role && may_have_role).then(|| Floor {
            role: role.as_ref().ok().copied(),
            runtime: requested,
            curve,
            node: context.node(),
        });
        let awaiting_pod_spec = if context.connections().kubernetes { runtime } else { None };
        Self { floor, immutable, awaiting_pod_spec }
    }

    /// Returns a rule's value and a note on how it falls short, or why the rule cannot be met.
    pub fn evaluate(
        &self,
        manager: &Manager,
        rule: &Rule,
        key: &Key,
        basis: Basis<'_>,
    ) -> Result<(Value, Option<String>), Status> {
        let is_unconfirmed =
            self.awaiting_pod_spec.is_some_and(|values| values.is_unconfirmed(key));
        if is_unconfirmed && rule.compounds() {
            return Err(State::Unresolved.because(UNCONFIRMED));
        }
        let (value, note) = rule.value(key, basis)?;
        let check = |value| Immutable::check(self.immutable, key, value, basis.runtime.get(key));
        if let Some(floor) = self.floor
            && *manager != Manager::Koordinator
            && let Some((raised, reason)) = floor.raise(key, &value)?
        {
            check(&raised)?;
            return Ok((raised, Some(reason)));
        }
        // A burst that was cut down to a new quota is still the same claim.
        check(if let Rule::Fixed(asked) = rule { asked } else { &value })?;
        Ok((value, note))
    }
}
