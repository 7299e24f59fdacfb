//! Keeps the desired values of a cgroup in the ledger up to date.

use std::collections::BTreeMap;

use cgwarden_model::{
    identity::{ContainerId, Level, ManagedId},
    policy::Manager,
    setting::{Curve, File, Value, v1},
};

use super::{
    boost,
    claim::{Claimed, Inputs},
    context::NodeContext,
    files::in_node_files,
    gates, pod_limits,
    rank::rank,
    tiers,
};
use crate::{
    clock::Time,
    ledger::{Immutable, InPod, Ledger, Managed},
};

/// What [`resolve`] found.
#[derive(Default)]
pub struct Resolution {
    /// Whether the desired values or the pause changed, so that the cgroup must be reconciled.
    pub changed: bool,
    /// Whether what the cgroup needs of its parent changed, so that the parent must be resolved.
    pub needs_changed: bool,
    /// When the cgroup must be resolved again, because a claim on it expires.
    pub next_expiry: Option<Time>,
}

/// Works out the desired values of a cgroup again. The history gives `cause` as the reason for
/// each value that changes.
pub fn resolve(
    ledger: &mut Ledger,
    context: &NodeContext,
    id: &ManagedId,
    mut cause: &str,
    now: Time,
) -> Resolution {
    match id {
        ManagedId::Tier(_) => {}
        ManagedId::Pod(uid) => {
            gates::approve_harmless_versions(ledger, context, id, now);
            work_out_weight_before_idle(ledger, context, id);
            pod_limits::correct(ledger, context.node(), uid);
        }
        ManagedId::Container(container) => {
            restore_originals(ledger, context, container, now);
            cause = boost::end_if_over(ledger, context, container, now).unwrap_or(cause);
            gates::approve_harmless_versions(ledger, context, id, now);
            fix_immutable_files(ledger, context, container, now);
        }
    }
    let Some(managed) = ledger.get(id) else { return Resolution::default() };
    let (mode, in_pod) = (context.mode(), managed.in_pod());
    let has_own_pause = in_pod.is_some_and(|one| one.pod.is_paused(one.level()));
    let rank_in_pod = |pod, container| {
        let inputs = Inputs::new(ledger, context, InPod { pod, container }, now);
        gates::rank_with_awaited(&inputs, managed.cgroup())
    };
    let ranked = match managed {
        Managed::Tier(tier) => {
            let below: Vec<_> =
                ledger.in_tier(&tier.path).map(|one| one.cgroup().needs()).collect();
            tiers::rank(context, &below)
        }
        Managed::Pod(pod) => rank_in_pod(pod, None),
        Managed::Container(pod, container) => rank_in_pod(pod, Some(container)),
    };
    let in_container = in_pod.filter(|one| one.container.is_some());
    let denied_by = in_container.and_then(|one| context.denied_by(&one.subject()));
    if let Some(uid) = in_pod.filter(|_| ranked.lacks_protection).map(|one| one.pod.uid.clone()) {
        ledger.protected.add_waiting(&uid);
    }
    ledger.set_protected(id, ranked.protected);
    let desired = in_node_files(ranked.desired, context.node());
    let Some(mut cgroup) = ledger.edit_cgroup(id) else { return Resolution::default() };
    // A paused cgroup keeps its values, so its parent goes on following those.
    let keeps_needs =
        has_own_pause && cgroup.is_resolved() && !mode.restores() && !mode.is_stopping;
    Resolution {
        changed: cgroup.set_denied_by(denied_by)
            | cgroup.set_desired(desired, has_own_pause || mode.pause.is_some(), cause),
        needs_changed: !keeps_needs && cgroup.set_needs(ranked.needs),
        next_expiry: ranked.next_expiry,
    }
}

/// Gives a pod that was idle before the agent could read its weight the one that kubelet derives
/// from its containers' requests.
fn work_out_weight_before_idle(ledger: &mut Ledger, context: &NodeContext, id: &ManagedId) {
    let (Some(Managed::Pod(pod)), idle) = (ledger.get(id), File::CpuIdle.into()) else { return };
    let known = pod.cgroup.known(&idle);
    if known.last_verified != Some(Value::number(1)) || known.weight_before_idle.is_some() {
        return;
    }
    let weight = File::CpuWeight.into();
    let requests = ledger.containers_of(pod);
    let shares = requests.filter_map(|one| v1::shares(one.runtime.requested.get(&weight)?));
    let Some(shares) = shares.reduce(u64::saturating_add) else { return };
    let is_v1 = context.node().is_v1(File::CpuWeight);
    let weight = Value::number(if is_v1 { shares } else { Curve::Linear.weight(shares) });
    if let Some(mut cgroup) = ledger.edit_cgroup(id) {
        cgroup.edit_known(&idle, |known| known.weight_before_idle = Some(weight.into()));
    }
}

/// Fixes the claims on the files that a policy has newly made immutable.
fn fix_immutable_files(ledger: &mut Ledger, context: &NodeContext, id: &ContainerId, now: Time) {
    let Some((pod, container)) = ledger.container_with_pod(id) else { return };
    if context.mode().restores() {
        return;
    }
    let in_pod = InPod { pod, container: Some(container) };
    let subject = in_pod.subject();
    let new: BTreeMap<_, _> = context
        .enforcing(&subject)
        .flat_map(|policy| policy.immutable.iter().map(|file| (*file, &policy.name)))
        .filter(|(file, _)| container.immutable.iter().all(|known| known.file.file != *file))
        .collect();
    if new.is_empty() {
        return;
    }
    // An override must not become permanent in this way.
    let inputs =
        Inputs { overrides: &[], ..Inputs::new(ledger, context, in_pod, now).without_boost() };
    let ranked = gates::rank_with_awaited(&inputs, &container.cgroup);
    // The claim is fixed as it was made, and is capped again each time that it is ranked.
    let mut desired = ranked.desired;
    desired.extend(ranked.uncapped_min.map(|uncapped| (File::MemoryMin.into(), uncapped)));
    let fixed: Vec<_> = new
        .into_iter()
        .filter_map(|(file, policy)| {
            Immutable::new(file, policy, &desired, &container.runtime.requested)
        })
        .collect();
    if let Some(container) = ledger.edit_container(id) {
        container.immutable.extend(fixed);
    }
}

/// Finds an earlier agent's edits among the values of a container that was found running.
///
/// An unconfirmed value counts as such an edit if a claim above the runtime's is on it and the
/// original is known. Any other may be another NRI plugin's, and stays the runtime's value.
fn restore_originals(ledger: &mut Ledger, context: &NodeContext, id: &ContainerId, now: Time) {
    let Some((pod, container)) = ledger.container_with_pod(id) else { return };
    let (name, runtime) = (&container.name, &container.runtime);
    let Some(unconfirmed) = runtime.unconfirmed.as_ref().filter(|some| !some.keys.is_empty())
    else {
        return;
    };
    let declared = pod.spec.as_ref().and_then(|spec| spec.as_kubelet_asks(name));
    let originals = unconfirmed.originals(declared.as_ref(), &runtime.requested);

    let mut trial = runtime.clone();
    for original in &originals {
        trial.restore_original(original);
    }
    let inputs = Inputs {
        subject: pod.subject(Level::Container(name)),
        cgroup: Claimed::Container {
            name,
            runtime: &trial,
            immutable: &container.immutable,
            boost: None,
        },
        ..Inputs::new(ledger, context, InPod { pod, container: Some(container) }, now)
    };
    let desired = rank(&inputs).desired;
    let mut restored = runtime.clone();
    for original in &originals {
        let winner = desired.get(&original.key).and_then(|desired| desired.winner.as_ref());
        if let Some(winner) = winner
            && winner.manager != Manager::Runtime
            && (original.is_certain || runtime.requested.get(&original.key) == Some(&winner.value))
        {
            restored.restore_original(original);
        }
    }
    if restored == *runtime {
        return;
    }
    let (uid, name) = (pod.uid.clone(), name.clone());
    if let Some(pod) = ledger.edit_pod(&uid) {
        pod.operators.note_size(&name, &restored.requested);
    }
    if let Some(container) = ledger.edit_container(id) {
        container.runtime = restored;
        container.add_baselines_for_replies(context.node());
    }
}

#[cfg(test)]
mod tests {
    use cgwarden_model::{
        identity::PodUid,
        policy::{Amounts, Declared, PodSpec},
        setting::{File, Node, Resources, Value},
    };

    use super::*;
    use crate::ledger::{OperatorClaim, RuntimeValues};

    /// Returns the desired limit of a container that is found with no record of it. All amounts are MiB.
    fn desired(
        policy: &str,
        created: i64,
        stored: i64,
        declared: Option<u64>,
        kubernetes: bool,
    ) -> u64 {
        let mut context = NodeContext::example(Node::example_v2(), &[policy]);
        context.edit_connections().kubernetes = kubernetes;
        let (mut ledger, _, id) = Ledger::example();
        ledger.edit_pod(&PodUid::new("u").unwrap()).unwrap().spec = declared.map(|declared| {
            let limits = Amounts { memory: Some(declared << 20), ..Amounts::default() };
            PodSpec {
                containers: vec![Declared { name: "app".into(), limits, ..Declared::default() }],
                ..PodSpec::default()
            }
        });
        let limited =
            |mebibytes: i64| Resources { memory: mebibytes << 20, ..Resources::default() };
        let mut runtime = RuntimeValues::found_running();
        runtime.refresh(&limited(stored), Some(&limited(created)));
        ledger.edit_container(&ContainerId::new("c").unwrap()).unwrap().runtime = runtime;

        resolve(&mut ledger, &context, &id, "", Time::ZERO);
        let value = ledger.cgroup(&id).unwrap().desired()[&File::MemoryMax.into()].value();
        value.unwrap().limit().unwrap().amount().unwrap() >> 20
    }

    #[test]
    fn an_earlier_agent_s_edit_is_not_taken_for_kubelet_s_value() {
        let half = "container: {memory: {max: 50%}}";
        assert_eq!(desired(half, 64, 32, None, false), 32);
        assert_eq!(desired(half, 64, 64, None, false), 32);
        // The container was resized to 128, and half of that is what it was created with.
        assert_eq!(desired(half, 64, 64, Some(128), true), 64);
        assert_eq!(desired(half, 64, 64, None, true), 64);
    }

    #[test]
    fn another_plugin_s_value_stands_where_we_claim_nothing() {
        assert_eq!(desired("container: {memory: {high: 50%}}", 64, 48, Some(64), true), 48);
    }

    #[test]
    fn the_next_claim_wins_when_one_expires() {
        let context =
            NodeContext::example(Node::example_v2(), &["container: {unified: {pids.max: 5}}"]);
        let (mut ledger, _, id) = Ledger::example();
        let end = Time::from_mins(1);
        let claim = OperatorClaim {
            level: Level::Container("app".into()),
            key: File::PidsMax.into(),
            value: Value::number(9),
            manager: "on-call".into(),
            since: Time::ZERO,
            until: Some(end),
            reason: None,
            pod_raise: None,
        };
        ledger.edit_pod(&PodUid::new("u").unwrap()).unwrap().operators.claims.push(claim);
        for (now, pids, next_expiry) in [(Time::ZERO, 9, Some(end)), (end, 5, None)] {
            let resolution = resolve(&mut ledger, &context, &id, "", now);
            let desired = ledger.cgroup(&id).unwrap().desired()[&File::PidsMax.into()].value();
            assert_eq!((resolution.changed, resolution.next_expiry), (true, next_expiry));
            assert_eq!(desired, Some(&Value::number(pids)));
        }
    }
}
