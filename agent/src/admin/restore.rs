//! `cgwarden restore`, which puts a node back as it would be without the agent.

use std::time::Duration;

use cgwarden_model::{
    identity::{ManagedId, Name},
    setting::Key,
};
use cgwarden_proto::admin::{Change, KeptPod, RestoreResponse};

use super::{
    error::AdminError,
    preview::{self, ComingValues, Preview},
    wait,
};
use crate::{
    claims::DryRun,
    engine::{Engine, state::State, status},
    ledger::Ledger,
    plan::Pause,
};

/// This is longer than an update's window, in which systemd is not synced.
const TIMEOUT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(50);
/// The kernel may accept a refused value at a later try, once a related file has been put back.
const TRIES_TO_WAIT_FOR: u32 = 5;

/// Puts back what the agent has changed, and pauses it. Blocks until that is done, or is stuck.
pub fn restore(engine: &Engine) -> Result<RestoreResponse, AdminError> {
    let (mut context, ids) = engine.read(|state| (state.context.clone(), state.ledger.ids()));
    context.set_asked_pause(Some(Pause::Restored));
    let mut dry_run = DryRun::new(&context, None, engine.clock().now());
    let expected = |id: ManagedId| {
        let preview = engine.read(|state| {
            let cgroup = state.ledger.cgroup(&id)?;
            Preview::new(state, &id, &mut dry_run, |key, _| cgroup.known(key).needs_restoring())
        })?;
        let mut changes = preview.changes(engine.tree(), &mut ComingValues::default());
        changes.retain(|change| change.from != change.to);
        Some((id, changes))
    };
    let expected: Vec<_> = ids.into_iter().filter_map(expected).collect();

    engine.update(|state, _| {
        state.context.set_asked_pause(Some(Pause::Restored));
        state.journal.report_pause(Name::default(), "restored", None, None);
    });
    // Whether the restore is stored is checked at its end.
    let _ = wait::apply_mode(engine, None, "the node was restored");
    let deadline = engine.clock().now() + TIMEOUT;
    while engine.read_each(|state, id| [is_under_way(state, id)]).contains(&true)
        && engine.clock().now() < deadline
    {
        std::thread::sleep(POLL);
    }

    let mut response = RestoreResponse {
        kept: engine.read(|state| kept_by_runtime(&state.ledger)),
        untold: engine.read_each(status::unsynced_unit),
        ..RestoreResponse::default()
    };
    for (id, mut changes) in expected {
        let left = engine.read(|state| {
            preview::update_states(state, &id, &mut changes);
            status::unrestored(state, &id)
        });
        for change in changes {
            if left.iter().any(|key| key.file.to_string() == change.file) {
                response.remaining.push(change);
            } else {
                response.restored.push(Change { state: "restored".into(), reason: None, ..change });
            }
        }
    }
    wait::for_store(engine)?;
    Ok(response)
}

/// Whether the cgroup has work left that only needs a little more time.
fn is_under_way(state: &State, id: &ManagedId) -> bool {
    let may_succeed = |key: &Key| {
        let retry = state.ledger.cgroup(id).and_then(|cgroup| cgroup.setting(key)?.retry.as_ref());
        retry.is_none_or(|retry| retry.failures < TRIES_TO_WAIT_FOR)
    };
    state.context.mode().restores()
        && (status::unsynced_unit(state, id).is_some()
            || status::unrestored(state, id).iter().any(may_succeed))
}

/// Returns the containers to which the runtime would give the agent's values again in an update.
fn kept_by_runtime(ledger: &Ledger) -> Vec<KeptPod> {
    let kept = ledger.containers().filter_map(|container| {
        let (pod, runtime) = (ledger.pod(&container.pod)?, &container.runtime);
        let additions = runtime.has_additions.then(|| "what was injected".to_owned());
        let settings: Vec<_> =
            runtime.edited_keys().map(ToString::to_string).chain(additions).collect();
        let (namespace, pod, container) =
            (pod.namespace.clone(), pod.name.clone(), container.name.clone());
        (!settings.is_empty()).then_some(KeptPod { namespace, pod, container, settings })
    });
    kept.collect()
}
