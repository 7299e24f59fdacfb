//! Sends each event from the runtime to its handler.

use cgwarden_model::identity::Name;

use super::{
    container, edit, pod,
    reply::{HookError, HookReply},
};
use crate::{
    engine::{boost, handle::Engine, state::CGROUPS_PER_LOCK},
    ledger::{ContainerInfo, Creation, RuntimeEvent, RuntimeValues, Stage, Via},
    report::Bound,
};

/// Applies an event, and returns the edits for its reply. It waits for neither the disk nor a
/// write: the caller awaits [`Engine::commit`] and the reply's reconciles, under its deadline.
pub fn handle(engine: &Engine, via: Via, event: RuntimeEvent) -> Result<HookReply, HookError> {
    let limit = engine.config().max_containers;
    match event {
        RuntimeEvent::PodStarting { pod, resources, overhead } => engine.update(|state, now| {
            pod::track(state, &pod, limit, now)?;
            pod::starting(&mut state.ledger, &state.context, via, &pod.uid, &resources, &overhead)
        }),
        RuntimeEvent::PodStopped(uid) => {
            engine.update(|state, now| pod::stopped(&state.ledger, &mut state.schedule, &uid, now));
            Ok(HookReply::default())
        }
        RuntimeEvent::PodResizing(uid) => {
            engine.update(|state, now| {
                pod::open_update_window(&mut state.ledger, &mut state.schedule, &uid, now);
                boost::end_for_resize(state, &uid, now);
            });
            Ok(HookReply::default())
        }
        RuntimeEvent::Creating { pod, name, attempt, id, resources } => {
            let runtime =
                RuntimeValues { bypasses_proxy: via != Via::Proxy, ..RuntimeValues::default() };
            let creation = Creation { name, attempt, id, runtime, time: engine.clock().now() };
            edit::create(engine, via, &pod, creation, &resources.unwrap_or_default())
        }
        RuntimeEvent::Container(stage, info) => {
            let applied = engine
                .update(|state, now| container::apply(state, via, stage, &info, limit, now))?;
            engine.metrics().late_containers(applied.was_missed.into());
            let reply = match &info.resources {
                Some(request) if applied.needs_edit => edit::update(engine, via, &info.id, request),
                _ => None,
            };
            Ok(HookReply { reconciles: applied.reconciles, ..reply.unwrap_or_default() })
        }
    }
}

/// Takes in a list of containers, which needs no reply.
pub fn handle_all(engine: &Engine, via: Via, containers: &[(Stage, ContainerInfo)]) {
    let (limit, mut missed, mut full) = (engine.config().max_containers, 0, None);
    // In batches, a repair never waits long for the lock, and workers do not wake after each container.
    for batch in containers.chunks(CGROUPS_PER_LOCK) {
        engine.update(|state, now| {
            for (stage, info) in batch {
                match container::apply(state, via, *stage, info, limit, now) {
                    Ok(applied) => missed += u64::from(applied.was_missed),
                    Err(error @ HookError::Full(..)) => full = Some(error),
                    // The container has ended meanwhile.
                    Err(HookError::NoPod | HookError::PolicyUnmet(_)) => {}
                }
            }
        });
    }
    engine.metrics().late_containers(missed);
    if let Some(error) = full {
        engine.metrics().bound_reached(Bound::Containers);
        engine.warn(Name::default(), error.to_string());
    }
}
