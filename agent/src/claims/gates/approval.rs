//! Decides which version of each gated policy counts for a running cgroup.

use std::{collections::BTreeSet, sync::Arc};

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, Manager, Subject, Version},
    setting::{Key, State},
};

use crate::{
    claims::{
        claim::Inputs,
        context::NodeContext,
        rank::{Ranked, rank},
    },
    clock::Time,
    ledger::{
        Approvals, CgroupState, Container, Desired, DesiredSettings, InPod, Ledger, Managed, Unmet,
        WindowKind,
    },
};

pub(super) fn find<'a>(versions: &'a [Version], name: &str) -> Option<&'a Version> {
    versions.iter().find(|version| &*version.policy.name == name)
}

/// Returns `versions` with the named policy at `version`, or without it for `None`.
pub(super) fn with(versions: &[Version], name: &str, version: Option<&Version>) -> Vec<Version> {
    versions.iter().filter(|other| &*other.policy.name != name).chain(version).cloned().collect()
}

/// Returns the desired values that the cgroup would have under these versions of the gated policies.
fn desired_under(inputs: &Inputs<'_>, versions: &[Version]) -> DesiredSettings {
    let subject = Subject { approved: Some(versions), ..inputs.subject };
    rank(&Inputs { subject, ..inputs.clone() }).desired
}

/// Whether each manager has the same value in both, even a manager that is outranked for now.
fn agree(a: Option<&Desired>, b: Option<&Desired>) -> bool {
    let values = |desired: Option<&Desired>| -> Vec<_> {
        let stack = desired.into_iter().flat_map(|desired| &desired.stack);
        stack.filter(|(_, value)| value.is_some()).cloned().collect()
    };
    let options = |desired: Option<&Desired>| {
        let winner = desired.and_then(|desired| desired.winner.as_ref());
        winner.map(|winner| (winner.force, winner.with_pod)).unwrap_or_default()
    };
    values(a) == values(b) && options(a) == options(b)
}

fn all_agree(a: &DesiredSettings, b: &DesiredSettings) -> bool {
    a.keys().chain(b.keys()).all(|key| agree(a.get(key), b.get(key)))
}

/// Returns the named policy's claims that are unresolved in `coming` and not in `in_force`.
fn newly_unresolved<'a>(
    in_force: &'a DesiredSettings,
    coming: &'a DesiredSettings,
    name: &'a str,
) -> impl Iterator<Item = (&'a Key, &'a Desired)> {
    let is_unresolved = move |desired: &Desired| {
        desired.unmet.as_ref().is_some_and(|unmet| {
            unmet.status.state == State::Unresolved
                && matches!(&unmet.manager, Manager::Policy(own) if **own == *name)
        })
    };
    coming.iter().filter(move |(key, desired)| {
        is_unresolved(desired) && !in_force.get(key).is_some_and(is_unresolved)
    })
}

/// Approves the latest version of each gated policy that needs no gate for this cgroup, and notes
/// the other policies as awaited.
pub fn approve_harmless_versions(
    ledger: &mut Ledger,
    context: &NodeContext,
    id: &ManagedId,
    now: Time,
) {
    let Some(in_pod) = ledger.get(id).and_then(Managed::in_pod) else { return };
    let (pod, known, mode) = (in_pod.pod, &*in_pod.cgroup().approvals, context.mode());
    let latest = context.gated(&in_pod.subject());
    if known.is_empty() && latest.is_empty() {
        return;
    }
    let mut next = Approvals { versions: known.versions.clone(), ..Approvals::default() };
    next.versions.retain(|old| {
        let latest = context.catalog().version(&old.policy.name);
        !mode.restores() && latest.is_none_or(|latest| latest.policy.is_gated())
    });
    let mut names = BTreeSet::new();
    // Audit mode approves nothing, because a version that was only audited has passed no gate.
    if !mode.audit && !mode.restores() {
        names.extend(latest.iter().chain(&next.versions).map(|one| Arc::clone(&one.policy.name)));
    }
    let inputs = Inputs::new(ledger, context, in_pod, now).without_boost();
    let mut reverted = Vec::new();
    for name in names {
        if find(&latest, &name) == find(&next.versions, &name) {
            continue;
        }
        let trial = with(&next.versions, &name, find(&latest, &name));
        let (in_force, coming) =
            (desired_under(&inputs, &next.versions), desired_under(&inputs, &trial));
        let before_transition = pod
            .transitions
            .get(&name)
            .map(|transition| with(&trial, &name, transition.before.as_ref()));
        let is_same = all_agree(&in_force, &coming);
        if is_being_created(ledger, in_pod)
            || is_same && newly_unresolved(&in_force, &coming, &name).next().is_none()
        {
            next.versions = trial;
        } else if is_same {
            next.dormant.push(name);
        } else if before_transition
            .is_some_and(|old| all_agree(&desired_under(&inputs, &old), &coming))
        {
            next.versions = trial;
            reverted.push(name);
        } else {
            let gates_of = |version: &Version| version.policy.gates.clone();
            let gates = (context.catalog().version(&name).as_ref().map(gates_of))
                .or_else(|| known.awaited.get(&name).cloned())
                .or_else(|| find(&next.versions, &name).map(gates_of));
            next.awaited.insert(name, gates.unwrap_or_default());
        }
    }
    let uid = pod.uid.clone();
    for name in reverted {
        if let Some(transition) =
            ledger.edit_pod(&uid).and_then(|pod| pod.transitions.get_mut(&name))
        {
            transition.is_reverted = true;
        }
    }
    if let Some(mut cgroup) = ledger.edit_cgroup(id) {
        cgroup.approvals.set(next);
    }
}

/// Whether the cgroup is new, and so is not gated. A pod is new while all of its containers are.
fn is_being_created(ledger: &Ledger, InPod { pod, container }: InPod<'_>) -> bool {
    let is_new = |container: &Container| {
        let is_starting = !container.has_had_dir || container.cgroup.is_in(WindowKind::Start);
        is_starting && !*container.cgroup.was_found_running
    };
    match container {
        None => {
            pod.containers.len() + pod.creations.len() > 0 && ledger.containers_of(pod).all(is_new)
        }
        Some(container) => is_new(container),
    }
}

/// Ranks the claims under the approved versions, and adds what each awaited version would change
/// as a claim that is not met.
pub fn rank_with_awaited(inputs: &Inputs<'_>, cgroup: &CgroupState) -> Ranked {
    let mut ranked = rank(inputs);
    let Approvals { versions, awaited, dormant } = &*cgroup.approvals;
    if inputs.context.skips_gates() || awaited.is_empty() && dormant.is_empty() {
        return ranked;
    }
    let in_force = ranked.desired.clone();
    let latest = inputs.context.gated(&inputs.subject);
    for name in awaited.keys().chain(dormant) {
        let coming = desired_under(inputs, &with(versions, name, find(&latest, name)));
        for (key, desired) in newly_unresolved(&in_force, &coming, name) {
            ranked.desired.entry(key.clone()).or_default().unmet.clone_from(&desired.unmet);
        }
        let keys = in_force.keys().chain(coming.keys());
        for key in keys.filter(|key| !agree(in_force.get(key), coming.get(key))) {
            let desired = ranked.desired.entry(key.clone()).or_default();
            desired.unmet = Some(Box::new(Unmet {
                manager: Manager::Policy(Arc::clone(name)),
                value: coming.get(key).and_then(Desired::value).cloned(),
                status: State::Gated
                    .because(format!("policy/{name} waits for its transition rules")),
            }));
            // A cgroup that was found running may have a version that an earlier agent approved,
            // so the runtime's value must not be written over it.
            if *cgroup.was_found_running && find(versions, name).is_none() {
                desired.winner.take_if(|winner| winner.manager == Manager::Runtime);
            }
        }
    }
    ranked
}

/// Returns the devices that approved and replaced versions name. The latest versions may not.
pub fn devices_of_old_versions(ledger: &Ledger) -> impl Iterator<Item = &String> {
    let cgroups = ledger.pods().map(|pod| &pod.cgroup);
    let cgroups = cgroups.chain(ledger.containers().map(|container| &container.cgroup));
    let transitions = ledger.pods().flat_map(|pod| pod.transitions.values());
    cgroups
        .flat_map(|cgroup| &cgroup.approvals.versions)
        .chain(transitions.filter_map(|transition| transition.before.as_ref()))
        .flat_map(|version| version.policy.devices())
}

/// Approves the version in force of each policy that gets its first transition rules in `next`.
/// Call this before `next` replaces the context's catalog.
pub fn approve_before_gating(ledger: &mut Ledger, context: &NodeContext, next: &Catalog) {
    if context.mode().audit {
        return;
    }
    let gated = next.policies().iter().filter(|policy| policy.is_gated());
    let in_force = gated.filter_map(|policy| context.catalog().version(&policy.name));
    for old in in_force.filter(|old| !old.policy.is_gated()) {
        for id in ledger.ids() {
            if ledger
                .get(&id)
                .and_then(Managed::in_pod)
                .is_some_and(|in_pod| context.selects(&old.policy, &in_pod.subject()))
                && let Some(mut cgroup) = ledger.edit_cgroup(&id)
            {
                approve(&mut cgroup, &old.policy.name, Some(&old));
            }
        }
    }
}

/// Makes `version` the one that counts for the cgroup. `None` approves the policy's removal.
pub(super) fn approve(cgroup: &mut CgroupState, name: &str, version: Option<&Version>) {
    let versions = with(&cgroup.approvals.versions, name, version);
    cgroup.approvals.set(Approvals { versions, ..cgroup.approvals.clone() });
}
