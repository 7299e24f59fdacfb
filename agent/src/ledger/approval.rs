//! Which version of each gated policy counts for a running cgroup.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, Manager, Version},
    setting::{Key, State},
};
use serde::{Deserialize, Serialize};

use super::{Container, Ledger, Operators, Pod, Want, Wanted, WindowKind, World, wanted::Unmet};

/// Versions are approved and not values, so that a percentage still follows a resize at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Approvals {
    pub(super) versions: Vec<Version>,
    /// The policies whose latest version would change something, each with the rules that it last named.
    #[serde(default)]
    pub awaited: BTreeMap<Arc<str>, BTreeSet<String>>,
    /// Those whose latest version changes nothing yet, but may once it can be resolved.
    #[serde(skip)]
    dormant: Vec<Arc<str>>,
}

impl Approvals {
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty() && self.awaited.is_empty() && self.dormant.is_empty()
    }
}

pub(super) fn find<'a>(versions: &'a [Version], name: &str) -> Option<&'a Version> {
    versions.iter().find(|version| &*version.policy.name == name)
}

pub(super) fn with(versions: &[Version], name: &str, version: Option<&Version>) -> Vec<Version> {
    versions.iter().filter(|other| &*other.policy.name != name).chain(version).cloned().collect()
}

/// Whether each manager has the same value in both, even one that is outranked for now.
fn agree(a: Option<&Want>, b: Option<&Want>) -> bool {
    let values = |want: Option<&Want>| -> Vec<_> {
        want.into_iter()
            .flat_map(|want| &want.stack)
            .filter(|(_, value)| value.is_some())
            .cloned()
            .collect()
    };
    let forces = |want: Option<&Want>| {
        want.and_then(|want| want.claim.as_ref()).is_some_and(|claim| claim.force)
    };
    values(a) == values(b) && forces(a) == forces(b)
}

fn all_agree(a: &Wanted, b: &Wanted) -> bool {
    a.keys().chain(b.keys()).all(|key| agree(a.get(key), b.get(key)))
}

/// The claims of a policy that are unresolved in `coming`, and are not so yet.
fn newly_unresolved<'a>(
    in_force: &'a Wanted,
    coming: &'a Wanted,
    name: &'a str,
) -> impl Iterator<Item = (&'a Key, &'a Want)> {
    let is_unresolved = move |want: &Want| {
        want.unmet.as_ref().is_some_and(|unmet| {
            unmet.status.state == State::Unresolved
                && matches!(&unmet.manager, Manager::Policy(own) if **own == *name)
        })
    };
    coming.iter().filter(move |(key, want)| {
        is_unresolved(want) && !in_force.get(key).is_some_and(is_unresolved)
    })
}

impl Ledger {
    /// Takes each latest version that needs no gate, and notes the others as awaited.
    pub(super) fn admit(&mut self, id: &ManagedId, world: &World) -> Option<()> {
        let (pod, container) = self.family(id)?;
        let known = &self.unit(id)?.approvals;
        let latest = world.gated(&pod.running(container));
        if known.is_empty() && latest.is_empty() {
            return None;
        }
        let mut next = Approvals { versions: known.versions.clone(), ..Approvals::default() };
        next.versions.retain(|old| {
            !world.restores()
                && world
                    .catalog
                    .version(&old.policy.name)
                    .is_none_or(|latest| latest.policy.is_gated())
        });
        let names: BTreeSet<_> = latest
            .iter()
            .chain(&next.versions)
            .map(|version| Arc::clone(&version.policy.name))
            .collect();
        let claims = |versions: &[Version]| self.claims_under(id, world, &pod.operators, versions);
        let mut reverted = Vec::new();
        // What was only audited has been through no gate.
        for name in names.into_iter().filter(|_| !world.audit && !world.restores()) {
            if find(&latest, &name) == find(&next.versions, &name) {
                continue;
            }
            let trial = with(&next.versions, &name, find(&latest, &name));
            let (in_force, coming) = (claims(&next.versions), claims(&trial));
            let before = pod
                .transitions
                .get(&name)
                .map(|transition| with(&trial, &name, transition.before.as_ref()));
            let is_same = all_agree(&in_force, &coming);
            if self.is_new(pod, container)
                || is_same && newly_unresolved(&in_force, &coming, &name).next().is_none()
            {
                next.versions = trial;
            } else if is_same {
                next.dormant.push(name);
            } else if before.is_some_and(|before| all_agree(&claims(&before), &coming)) {
                next.versions = trial;
                reverted.push(name);
            } else {
                let gates = |version: &Version| version.policy.gates.clone();
                let last = world
                    .catalog
                    .version(&name)
                    .as_ref()
                    .map(gates)
                    .or_else(|| known.awaited.get(&name).cloned());
                next.awaited.insert(
                    Arc::clone(&name),
                    last.or_else(|| find(&next.versions, &name).map(gates)).unwrap_or_default(),
                );
            }
        }
        if next != *known {
            let uid = pod.uid.clone();
            for name in reverted {
                self.edit_pod(&uid)?.transitions.get_mut(&name)?.is_reverted = true;
            }
            self.unit_mut(id)?.approvals = next;
            self.mark_unsaved(id.clone());
        }
        Some(())
    }

    /// Creation is never gated. A pod is new while all that it has is being created.
    fn is_new(&self, pod: &Pod, container: Option<&Container>) -> bool {
        let is_new = |container: &Container| {
            !container.unit.is_late && (!container.seen || container.unit.is_in(WindowKind::Start))
        };
        let mut all = self.containers_of(pod);
        container.map_or_else(
            || pod.containers.len() + pod.creations().count() > 0 && all.all(is_new),
            is_new,
        )
    }

    /// Adds what each awaited version would change, as a claim that is not met.
    pub(super) fn mark_gated(
        &self,
        id: &ManagedId,
        world: &World,
        operators: &Operators,
        wanted: &mut Wanted,
    ) -> Option<()> {
        let ((pod, container), unit) =
            self.family(id).zip(self.unit(id)).filter(|_| !world.skips_gates)?;
        let Approvals { versions, awaited, dormant } = &unit.approvals;
        let in_force = (awaited.len() + dormant.len() > 0).then(|| wanted.clone())?;
        let latest = world.gated(&pod.running(container));
        for name in awaited.keys().chain(dormant) {
            let coming =
                self.claims_under(id, world, operators, &with(versions, name, find(&latest, name)));
            for (key, want) in newly_unresolved(&in_force, &coming, name) {
                wanted.entry(key.clone()).or_default().unmet.clone_from(&want.unmet);
            }
            for key in in_force
                .keys()
                .chain(coming.keys())
                .filter(|key| !agree(in_force.get(key), coming.get(key)))
            {
                let want = wanted.entry(key.clone()).or_default();
                let value =
                    coming.get(key).and_then(|want| Some(want.claim.as_ref()?.value.clone()));
                let status =
                    State::Gated.because(format!("policy/{name} waits for its transition rules"));
                want.unmet = Some(Box::new(Unmet {
                    manager: Manager::Policy(Arc::clone(name)),
                    value,
                    status,
                }));
                // A cgroup that was found running may have a version that an earlier agent approved.
                want.claim.take_if(|claim| {
                    claim.manager == Manager::Runtime
                        && unit.is_late
                        && find(versions, name).is_none()
                });
            }
        }
        Some(())
    }

    /// The devices that the versions in force or in reserve name, which the latest ones may not.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        let units = self
            .pods()
            .map(|pod| &pod.unit)
            .chain(self.containers().map(|container| &container.unit));
        let before = self
            .pods()
            .flat_map(|pod| pod.transitions.values())
            .filter_map(|transition| transition.before.as_ref());
        units
            .flat_map(|unit| &unit.approvals.versions)
            .chain(before)
            .flat_map(|version| version.policy.devices())
    }

    /// Call before `next` replaces the world's catalog. What a policy had set before it got its
    /// transition rules counts as approved.
    pub fn keep_ungated(&mut self, world: &World, next: &Catalog) {
        let newly_gated = next.policies().iter().filter(|policy| policy.is_gated() && !world.audit);
        for old in newly_gated
            .filter_map(|policy| world.catalog.version(&policy.name))
            .filter(|old| !old.policy.is_gated())
        {
            for id in self.unit_ids() {
                let is_selected = self.family(&id).is_some_and(|(pod, container)| {
                    world.selects(&old.policy, &pod.running(container))
                });
                if let Some(unit) = self.unit_mut(&id).filter(|_| is_selected) {
                    unit.approvals.versions =
                        with(&unit.approvals.versions, &old.policy.name, Some(&old));
                    self.mark_unsaved(id);
                }
            }
        }
    }
}
