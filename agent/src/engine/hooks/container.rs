//! The events in the life of a container, from the time that it has an id.
#![expect(clippy::similar_names, reason = "`state` and `stage` are the usual words for both")]

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, ManagedId},
    setting::{File, Refusals},
};
use tokio::sync::oneshot;

use super::{pod, reply::HookError};
use crate::{
    clock::Time,
    engine::{
        boost,
        state::{Journal, State},
    },
    ledger::{
        CgroupState, Container, ContainerInfo, Ledger, RuntimeValues, Stage, Via, WindowChange,
        WindowKind,
    },
};

/// What is left to do after an event has been applied to the ledger.
#[derive(Default)]
pub struct Applied {
    /// Whether the container is new, and the agent missed its creation.
    pub was_missed: bool,
    /// Whether the event is an update request whose reply is to have the desired values.
    pub needs_edit: bool,
    /// The reconciles that the reply waits for.
    pub reconciles: Vec<oneshot::Receiver<()>>,
}

/// The most bytes in the name of a directory.
const NAME_MAX: usize = 255;

/// How far the values that the runtime has stored can be taken for those in force.
///
/// CRI-O shows a container's creation values again after it has restarted. Up to 1.35 it also keeps
/// the creation's unified values through every update.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    Always,
    /// Nothing better is known yet.
    ThisOnce,
    ChangesOnly,
}

/// Applies one event to the ledger, and queues the container. At most `limit` containers are tracked.
pub fn apply(
    state: &mut State,
    via: Via,
    stage: Stage,
    info: &ContainerInfo,
    limit: usize,
    now: Time,
) -> Result<Applied, HookError> {
    let (id, mut applied) = (&info.id, Applied::default());
    let was_known = state.ledger.container(id.as_str()).is_some();
    if !was_known {
        // NRI reports the removal of containers that ended long ago.
        let is_over = state.ledger.ended(id.as_str()).is_some()
            || stage == Stage::Stopped && via != Via::Proxy;
        if is_over && !matches!(stage, Stage::Starting | Stage::Configured) {
            return Ok(applied);
        }
        applied.was_missed = track(state, via, stage, info, limit, now)?;
    }
    let container = state.ledger.edit_container(id).ok_or(HookError::NoPod)?;
    if !is_new_information(container, via, stage, info, now) {
        return Ok(applied);
    }
    let has_request = info.resources.as_ref().is_some_and(|resources| !resources.is_empty());
    advance(container, via, stage, has_request, now);
    if matches!(stage, Stage::Starting | Stage::Updating) || !was_known {
        container.add_baselines_for_replies(state.context.node());
    }
    if let Some(name) = info.subgroup.as_deref().filter(|name| name.len() <= NAME_MAX) {
        container.named_subgroup = Some(name.into());
    }
    let (uid, is_cri_o) = (container.pod.clone(), state.context.connections().is_cri_o);
    if is_cri_o && via == Via::Nri && stage == Stage::Found {
        // CRI-O may have restarted, so the kernel's values say what has happened meanwhile.
        container.last_shown.clear();
        container.cgroup.after_downtime = true;
    }
    if has_request {
        let trust = match (is_cri_o, was_known && stage != Stage::Starting) {
            (false, _) => Trust::Always,
            (true, false) => Trust::ThisOnce,
            (true, true) => Trust::ChangesOnly,
        };
        merge_resources(&mut state.ledger, &mut state.journal, (via, stage), info, trust);
    }

    let is_start = matches!(stage, Stage::Starting | Stage::Configured | Stage::Started);
    if !was_known && is_start {
        boost::start(state, id, now);
    }

    let ids = [ManagedId::Pod(uid.clone()), ManagedId::Container(id.clone())];
    if stage == Stage::Updating {
        pod::open_update_window(&mut state.ledger, &mut state.schedule, &uid, now);
        applied.needs_edit = has_request;
    }
    let awaited: Vec<_> = match (stage, via) {
        (Stage::Updating, _) => ids.iter().filter(|id| could_fail_update(state, id)).collect(),
        (Stage::Configured, _) => ids.iter().collect(),
        (Stage::Started, Via::Proxy) => vec![&ids[1]],
        _ => Vec::new(),
    };
    let cause = match stage {
        Stage::Updating | Stage::Updated => "a resize or other update",
        Stage::Found if was_known => "an update that no hook told of",
        Stage::Found => "the container was found running",
        _ => "the container started",
    };
    state.resolver(now).resolve_each(&ids, cause);
    state.schedule.enqueue(&ids[1]).locate(Trigger::Hook).all |= stage != Stage::Stopped;
    applied.reconciles = awaited.into_iter().map(|id| state.schedule.wait_for(id)).collect();
    Ok(applied)
}

/// Adds a container to the ledger, and returns whether the agent missed its creation.
fn track(
    state: &mut State,
    via: Via,
    stage: Stage,
    info: &ContainerInfo,
    limit: usize,
    now: Time,
) -> Result<bool, HookError> {
    let pod_info = info.pod.as_ref().ok_or(HookError::NoPod)?;
    if state.ledger.containers().len() >= limit {
        return Err(HookError::Full(limit, "containers"));
    }
    pod::track(state, pod_info, limit, now)?;
    let State { ledger, schedule, journal, oom, .. } = state;
    let pod = ledger.edit_pod(&pod_info.uid).ok_or(HookError::NoPod)?;
    if stage == Stage::Stopped {
        // If the pod's directory does not exist by now, it never will.
        pod.cgroup.change_window(WindowChange::Close(WindowKind::Start), now);
    }
    let creation = pod.take_creation(&info.id, &info.name, info.attempt);
    let was_missed = creation.is_none();
    let runtime = if let Some(creation) = creation {
        creation.runtime
    } else {
        pod.cgroup.was_found_running.set(true);
        RuntimeValues { bypasses_proxy: via != Via::Proxy, ..RuntimeValues::found_running() }
    };
    let mut container =
        Container::new(info.id.clone(), pod_info.uid.clone(), info.name.clone(), runtime, now);
    container.cgroup.was_found_running.set(was_missed);
    if stage == Stage::Started {
        container.cgroup.change_window(WindowChange::Open(WindowKind::Start), now);
    }
    ledger.add_container(container);

    warn_about_refusals(ledger, journal, &info.id, &Refusals::new());
    // A kill may have been waiting to learn whose cgroup it hit.
    oom.attribute_kills(ledger, schedule, now);
    Ok(was_missed && stage != Stage::Stopped)
}

/// Notes when the runtime last spoke of the container. Returns false for an event that repeats an
/// earlier one or is out of date.
fn is_new_information(
    container: &mut Container,
    via: Via,
    stage: Stage,
    info: &ContainerInfo,
    now: Time,
) -> bool {
    let was_updated_by_proxy = std::mem::take(&mut container.is_updated_by_proxy);
    match via {
        Via::Nri if was_updated_by_proxy && stage == Stage::Updating => return false,
        Via::Cri { asked_at } => {
            // The runtime stores an update only after its hook, so CRI still shows the old values.
            if container.last_hook > asked_at || container.cgroup.is_open(WindowKind::Update, now) {
                return false;
            }
            if info.resources.is_some() {
                container.cgroup.last_cri_query = asked_at;
            }
        }
        Via::Nri | Via::Proxy => container.last_hook = now,
    }
    container.runtime.bypasses_proxy &= via != Via::Proxy;
    true
}

/// Opens or closes the container's window for this stage of its life.
fn advance(container: &mut Container, via: Via, stage: Stage, has_request: bool, now: Time) {
    let change = match stage {
        Stage::Starting => WindowChange::Open(WindowKind::Start),
        Stage::Configured => WindowChange::Configured,
        Stage::Started | Stage::Found => WindowChange::Close(WindowKind::Start),
        Stage::Updating => {
            container.changed_at = now;
            container.is_updated_by_proxy = via == Via::Proxy && has_request;
            WindowChange::Open(if has_request { WindowKind::Update } else { WindowKind::Blind })
        }
        Stage::Updated => WindowChange::Close(WindowKind::Update),
        Stage::Stopped => return container.is_stopping = true,
    };
    container.cgroup.change_window(change, now);
}

/// Merges the resources in an event into the runtime's values.
fn merge_resources(
    ledger: &mut Ledger,
    journal: &mut Journal,
    (via, stage): (Via, Stage),
    info: &ContainerInfo,
    trust: Trust,
) {
    let Some((pod, container)) = ledger.container_with_pod(&info.id) else { return };
    let declared = pod.spec.as_ref().and_then(|spec| spec.as_kubelet_asks(&container.name));
    let has_missed_resize = pod.resized_at > container.changed_at;
    let (Some(resources), Some(container)) = (&info.resources, ledger.edit_container(&info.id))
    else {
        return;
    };
    let runtime = &mut container.runtime;
    let old_refusals = runtime.refusals.clone();
    match (via, stage) {
        (_, Stage::Updating) => runtime.update(resources, declared.as_ref()),
        (Via::Proxy, _) if runtime.requested.is_empty() => runtime.absorb(resources),
        // Outside an update, a hook only repeats what the proxy remembers.
        (Via::Proxy, _) => return,
        _ => {
            if trust != Trust::ChangesOnly {
                runtime.refresh(resources, info.created.as_ref());
            }
            if trust != Trust::Always {
                runtime.refresh_changed(resources, &mut container.last_shown);
            }
            if let Some(declared) = declared.as_ref().filter(|_| has_missed_resize) {
                runtime.follow_spec(declared);
            }
        }
    }
    if via == Via::Proxy {
        runtime.oom_score_adj.get_or_insert(resources.oom_score_adj);
    }
    warn_about_refusals(ledger, journal, &info.id, &old_refusals);
}

/// Warns about each new name in the runtime's request that is not a setting. A refused value of a
/// known file shows in that setting's state instead.
fn warn_about_refusals(ledger: &Ledger, journal: &mut Journal, id: &ContainerId, old: &Refusals) {
    let Some(container) = ledger.container(id.as_str()) else { return };
    for (_, reason) in
        container.runtime.stray_refusals().filter(|(name, _)| !old.contains_key(*name))
    {
        let name = ledger.name(&ManagedId::Container(id.clone()));
        journal.warn(name, format!("part of the runtime's request is refused: {reason}"));
    }
}

/// Whether the runtime's update has to wait for a reconcile of this cgroup. The update fails on a
/// cgroup that is idle or has burst, it can kill in one whose `memory.min` is above the new limit,
/// and it must not overlap with the agent's call to systemd.
fn could_fail_update(State { ledger, systemd, .. }: &State, id: &ManagedId) -> bool {
    let is_in_the_way =
        |cgroup: &CgroupState| cgroup.can_block_updates() || cgroup.manages(File::MemoryMin);
    systemd.is_in_flight(id) || ledger.cgroup(id).is_some_and(is_in_the_way)
}
