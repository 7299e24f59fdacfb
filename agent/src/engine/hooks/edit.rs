//! Edits the runtime's create and update requests, so that the runtime writes the desired values itself.
//!
//! Each edit takes a snapshot, reads the few files that it depends on without the lock, and then
//! notes in the ledger what it has replied.

use cgwarden_model::{
    identity::{ContainerId, Level, ManagedId, PodUid},
    policy::{Inject, Manager},
    setting::{self, File, Resources, Settings},
};

use super::{
    pod,
    reply::{Edited, HookError, HookReply, Withdrawal},
    snapshot::Snapshot,
};
use crate::{
    claims::{self, Inputs},
    clock::Time,
    engine::{handle::Engine, relatives, state::State},
    ledger::{
        Container, Creation, DesiredSettings, InPod, Ledger, Pod, PodInfo, RuntimeValues, Via,
    },
    plan::{Purpose, Reply, ReplyInput, WritePolicy, waits_for_pods_cpuset, write_policy},
};

/// What policies do to a new container besides its resources.
struct Additions {
    write_policy: WritePolicy,
    /// The policies that refuse the container if they cannot be met.
    failing: Vec<Manager>,
    inject: Inject,
    oom_score_adj: Option<i64>,
}

/// Answers the request to create a container, and remembers the creation until the container starts.
pub fn create(
    engine: &Engine,
    via: Via,
    pod: &PodInfo,
    mut creation: Creation,
    request: &Resources,
) -> Result<HookReply, HookError> {
    creation.runtime.absorb(request);
    let snapshot = engine.update(|state, now| {
        pod::track(state, pod, engine.config().max_containers, now)?;
        snapshot_creation(state, via, &pod.uid, &creation, request, now)
    })?;
    let Some((snapshot, additions)) = snapshot else { return Ok(HookReply::default()) };

    let (mut resources, mut inject) = (request.clone(), Inject::default());

    if matches!(additions.write_policy, WritePolicy::Allowed | WritePolicy::DirectOnly) {
        let reply = snapshot.reply(engine.tree());
        check_failure_policies(&reply, &additions.failing)?;
        if additions.write_policy == WritePolicy::Allowed {
            (resources, inject, creation.runtime) =
                (reply.resources, additions.inject, reply.runtime);
            resources.oom_score_adj = additions.oom_score_adj.unwrap_or(resources.oom_score_adj);
            creation.runtime.has_additions = additions.oom_score_adj.is_some()
                || !inject.env.is_empty()
                || !inject.annotations.is_empty();
        }
    }
    creation.runtime.oom_score_adj = Some(resources.oom_score_adj);
    let edited = Edited::Creation(pod.uid.clone(), creation.name.clone());
    let withdrawal = (resources != *request).then(|| Box::new(Withdrawal { edited, snapshot }));

    engine.update(|state, now| {
        state.ledger.edit_pod(&pod.uid).ok_or(HookError::NoPod)?.add_creation(creation);
        let (id, mut reconciles) = (ManagedId::Pod(pod.uid.clone()), Vec::new());
        // On v1 the pod's quota may have to grow before the runtime can create this container.
        if state.resolver(now).resolve(&id, "a container started") {
            reconciles.push(state.schedule.wait_for(&id));
        }
        Ok(HookReply {
            resources: (resources != *request).then_some(resources),
            inject,
            reconciles,
            withdrawal,
        })
    })
}

/// Returns `None` if the proxy has answered this creation already. Only one of the proxy and NRI
/// may adjust a container, and the proxy is asked first.
fn snapshot_creation(
    state: &mut State,
    via: Via,
    uid: &PodUid,
    creation: &Creation,
    request: &Resources,
    now: Time,
) -> Result<Option<(Snapshot, Additions)>, HookError> {
    if let Some(id) = &creation.id
        && state.ledger.pod(uid).is_some_and(|pod| pod.has_unidentified_creation(&creation.name))
        && let Some(pod) = state.ledger.edit_pod(uid)
    {
        pod.identify_creation(&creation.name, id);
        return Ok(None);
    }
    state.resolver(now).end_resized_claims(uid, &creation.name, &creation.runtime.requested);
    let State { ledger, context, .. } = &*state;
    let pod = ledger.pod(uid).ok_or(HookError::NoPod)?;
    let inputs = Inputs::for_creation(ledger, context, pod, creation, now);
    let is_paused = pod.is_paused(Level::Container(&creation.name));
    let failing =
        context.enforcing(&inputs.subject).filter(|policy| policy.fails_in(&pod.namespace));
    let additions = Additions {
        write_policy: write_policy(context.mode(), is_paused, Purpose::CreateReply(via)),
        failing: failing.map(|policy| policy.manager()).collect(),
        inject: context.injection(&inputs.subject),
        oom_score_adj: if via == Via::Nri && context.connections().nri_ignores_oom_score {
            None
        } else {
            context.oom_score_adj(&inputs.subject).map(|(_, score)| score)
        },
    };
    let input = ReplyInput {
        via,
        request: request.clone(),
        desired: desired_in_reply(ledger, pod, &inputs),
        runtime: creation.runtime.clone(),
        in_force: None,
        is_cri_o: context.connections().is_cri_o,
    };
    Ok(Some((Snapshot::new(input, pod, Vec::new(), &inputs), additions)))
}

/// Leaves a cpuset to a direct write if a container of the pod has exclusive CPUs, because the kernel
/// can then refuse it, and if the pod's has to be written first.
fn desired_in_reply(ledger: &Ledger, pod: &Pod, inputs: &Inputs<'_>) -> DesiredSettings {
    let mut desired = claims::rank(inputs).desired;
    let is_exclusive = |one: &Container| {
        one.cgroup.manages(File::CpusExclusive) || one.cgroup.manages(File::Partition)
    };
    if ledger.containers_of(pod).any(is_exclusive) {
        desired.remove(&File::Cpus.into());
    }
    let unsettled = relatives::unsettled_in([&pod.cgroup]);
    desired.retain(|key, _| !waits_for_pods_cpuset(key.file, &unsettled, inputs.context.node()));
    desired
}

/// Refuses the container if a claim of one of the `failing` policies cannot be met.
fn check_failure_policies(reply: &Reply, failing: &[Manager]) -> Result<(), HookError> {
    let fatal: Vec<_> = (reply.unmet.iter())
        .filter(|(manager, _, status)| {
            failing.contains(manager) && status.state != setting::State::Ineffective
        })
        .map(|(manager, key, status)| format!("{manager} cannot be met: {key} is {status}"))
        .collect();
    if fatal.is_empty() { Ok(()) } else { Err(HookError::PolicyUnmet(fatal.join("; "))) }
}

/// Takes back the edits of a reply that has not been stored, and leaves them to direct writes.
///
/// After a crash the agent would take such an edit for the runtime's own value, and apply a
/// percentage to it a second time.
pub fn withdraw_edits(engine: &Engine, reply: &mut HookReply) {
    let Some(withdrawal) = reply.withdrawal.take() else { return };
    let Withdrawal { edited, snapshot } = *withdrawal;
    let Reply { resources, runtime, .. } = snapshot.without_claims().reply(engine.tree());
    // The OOM score and the other additions cannot be made later and cannot compound, so they stay.
    if let Some(sent) = &mut reply.resources {
        *sent = Resources { oom_score_adj: sent.oom_score_adj, ..resources };
    }
    engine.update(|State { ledger, .. }, _| {
        let noted = match &edited {
            Edited::Update(id) => ledger.edit_container(id).map(|container| &mut container.runtime),
            Edited::Creation(uid, name) => ledger.edit_pod(uid).and_then(|pod| {
                Some(&mut pod.creations.iter_mut().find(|one| one.name == *name)?.runtime)
            }),
        };
        if let Some(noted) = noted {
            let (oom_score_adj, has_additions) = (noted.oom_score_adj, noted.has_additions);
            *noted = RuntimeValues { oom_score_adj, has_additions, ..runtime };
        }
    });
}

/// Returns the reply to an update request, or `None` if the request stays as it is.
pub fn update(
    engine: &Engine,
    via: Via,
    id: &ContainerId,
    request: &Resources,
) -> Option<HookReply> {
    loop {
        let now = engine.clock().now();
        let snapshot = engine.read(|state| snapshot_update(state, via, id, request, now))?;
        let Reply { resources, runtime, .. } = snapshot.reply(engine.tree());
        let is_noted = runtime == snapshot.input.runtime
            || engine.update(|State { ledger, context, .. }, _| {
                // If a worker has adopted a resize meanwhile, the reply is made again from the new values.
                let container = ledger.edit_container(id);
                let Some(container) =
                    container.filter(|current| current.runtime == snapshot.input.runtime)
                else {
                    return false;
                };
                container.runtime = runtime;
                container.add_baselines_for_replies(context.node());
                true
            });
        if is_noted {
            let withdrawal =
                Some(Box::new(Withdrawal { edited: Edited::Update(id.clone()), snapshot }));
            let reply = |resources| HookReply { resources, withdrawal, ..HookReply::default() };
            return (resources != *request).then(|| reply(Some(resources)));
        }
    }
}

/// Returns `None` if the container has ended, or the agent may not edit the reply.
fn snapshot_update(
    State { ledger, context, locations, .. }: &State,
    via: Via,
    id: &ContainerId,
    request: &Resources,
    now: Time,
) -> Option<Snapshot> {
    let (pod, container) = ledger.container_with_pod(id)?;
    let cgroup = &container.cgroup;
    if write_policy(context.mode(), cgroup.is_paused(), Purpose::UpdateReply(via))
        != WritePolicy::Allowed
    {
        return None;
    }
    let in_pod = InPod { pod, container: Some(container) };
    let inputs = Inputs::new(ledger, context, in_pod, now).without_boost();
    let mut desired = desired_in_reply(ledger, pod, &inputs);
    // A `memory.high` that was lifted after a stall waits for the guard, even if it is forced.
    if cgroup.lift.is_some()
        && let Some(high) =
            desired.get_mut(&File::MemoryHigh.into()).and_then(|one| one.winner.as_mut())
    {
        high.force = false;
    }
    let in_force: Settings = (cgroup.settings())
        .filter_map(|(key, setting)| Some((key.clone(), setting.known.last_verified.clone()?)))
        .collect();
    let input = ReplyInput {
        via,
        request: request.clone(),
        desired,
        runtime: container.runtime.clone(),
        in_force: Some(in_force),
        is_cri_o: context.connections().is_cri_o,
    };
    let dirs = locations.dirs(&ManagedId::Container(id.clone())).to_vec();
    Some(Snapshot::new(input, pod, dirs, &inputs))
}
