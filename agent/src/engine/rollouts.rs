//! What the gates thread asks of the engine: which checks are due, and what came of them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cgwarden_model::policy::{Kind, LabelSelector, Object, TransitionRules};

use super::{
    flush,
    handle::Engine,
    state::{Agenda, State},
};
use crate::{
    gate::{Check, Wait, budget::Peer},
    ledger::Pod,
};

/// Ends when the agenda may have changed.
pub async fn wait_for_change(engine: &Engine) {
    engine.read(|state| state.rollouts.wakeup()).notified().await;
}

/// Returns the checks that are due, and how soon the agenda changes by itself.
pub fn agenda(engine: &Engine) -> (Agenda, Option<Duration>) {
    engine.update(|State { ledger, context, journal, rollouts, .. }, now| {
        rollouts.advance_all(ledger, context, journal, now);
        rollouts.agenda(ledger, now)
    })
}

/// Takes in the result of a check. It is ignored if the pod or the policy has moved on meanwhile.
pub async fn conclude(engine: &Engine, check: &Check, result: Result<(), Wait>) {
    if let Err(wait) = result {
        return engine.update(|State { ledger, journal, rollouts, .. }, _| {
            rollouts.note_wait(check, wait, ledger, journal)
        });
    }
    engine.update(|state, now| {
        let State { ledger, context, journal, rollouts, .. } = state;
        if let Some(step) = rollouts.pass(check, ledger, context, journal, now) {
            let cause =
                format!("policy/{} passed its transition rules", step.policy.unwrap_or_default());
            state.resolver(now).resolve_pod(&check.uid, &cause);
        }
    });
    // A failure has been reported, and the change is stored later.
    let _ = flush::stored(engine, Instant::now(), flush::STORE_TIMEOUT).await;
}

/// Returns the rule object of this name that a policy file has for a namespace.
pub fn rules_from_files(
    engine: &Engine,
    namespace: &str,
    name: &str,
) -> Option<Arc<TransitionRules>> {
    engine.read(|state| match state.context.catalog().find(Kind::Rules, namespace, name)?.1 {
        Object::Rules(rules) => Some(Arc::clone(rules)),
        _ => None,
    })
}

/// Returns this node's pods, for a budget without an API server. A pod counts as Ready while one of
/// its containers runs.
pub fn local_peers(engine: &Engine, namespace: &str, selector: &LabelSelector) -> Vec<Peer> {
    let is_selected = |pod: &&Pod| pod.namespace == namespace && selector.matches(&pod.labels);
    let peer = |pod: &Pod| Peer {
        uid: pod.uid.clone(),
        name: pod.name.clone(),
        is_ready: !pod.containers.is_empty(),
    };
    engine.read(|state| state.ledger.pods().filter(is_selected).map(peer).collect())
}
