//! `cgwarden pause` and `cgwarden resume`.

use std::time::Duration;

use cgwarden_model::identity::{Level, Name, Target};

use super::{error::AdminError, target, wait};
use crate::{
    claims::NodeContext,
    clock::Time,
    engine::{Engine, expiry, state::State},
    ledger::Ledger,
    plan::Pause,
};

/// Pauses a pod or a container, or without a target the whole node. No write starts after this returns.
pub fn pause(
    engine: &Engine,
    target: Option<&Target>,
    ttl: Option<Duration>,
    reason: Option<String>,
) -> Result<(), AdminError> {
    engine.update(|state, now| {
        let State { ledger, context, journal, .. } = state;
        let end = ttl.map_or(Time::MAX, |ttl| now + ttl);
        let name = if let Some(target) = target {
            let found = target::find(ledger, target)?;
            let (uid, level, name) =
                (found.pod.uid.clone(), found.level().into_owned(), found.managed().name());
            if let Some(pod) = ledger.edit_pod(&uid) {
                pod.pauses.insert(level, end);
            }
            name
        } else if context.mode().restores() {
            return Err(refused("the node is restored, and so paused already"));
        } else {
            context.set_asked_pause(Some(Pause::Until(end)));
            Name::default()
        };
        journal.report_pause(name, "paused", ttl, reason);
        // This sets the timer for the pause's end.
        expiry::expire(&mut state.resolver(now));
        Ok(())
    })?;
    wait::apply_mode(engine, target, "a pause")
}

/// Ends a target's pauses, or without a target every pause and a restore. Returns how many it ended.
pub fn resume(engine: &Engine, target: Option<&Target>) -> Result<usize, AdminError> {
    let ended = engine.update(|State { ledger, context, journal, .. }, _| {
        if context.options().mode.pause.is_some() {
            return Err(refused("the agent's --mode pauses it; change that, or the chart's mode"));
        }
        let (ended, name) = match target {
            Some(target) => resume_target(ledger, context, target)?,
            None => (resume_all(ledger, context), Name::default()),
        };
        if ended > 0 {
            journal.report_pause(name, "resumed", None, None);
        }
        Ok(ended)
    })?;
    wait::apply_mode(engine, target, "a pause ended")?;
    Ok(ended)
}

fn resume_target(
    ledger: &mut Ledger,
    context: &NodeContext,
    target: &Target,
) -> Result<(usize, Name), AdminError> {
    let found = target::find(ledger, target)?;
    let (pod, level, name) = (found.pod, found.level().into_owned(), found.managed().name());
    if context.mode().pause.is_some() {
        return Err(refused("the whole node is paused; resume with no target ends that"));
    }
    if level != Level::Pod && pod.pauses.contains_key(&Level::Pod) {
        return Err(refused("its whole pod is paused; resume the pod"));
    }
    let ends = |paused: &Level, _: &mut Time| level == Level::Pod || level == *paused;
    let pod = ledger.edit_pod(&pod.uid.clone());
    Ok((pod.map_or(0, |pod| pod.pauses.extract_if(.., ends).count()), name))
}

fn resume_all(ledger: &mut Ledger, context: &mut NodeContext) -> usize {
    let mut ended = usize::from(context.mode().pause.is_some());
    context.set_asked_pause(None);
    let paused = ledger.pods().filter(|pod| !pod.pauses.is_empty());
    for uid in paused.map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
        ended += ledger.edit_pod(&uid).map_or(0, |pod| std::mem::take(&mut pod.pauses).len());
    }
    ended
}

fn refused(reason: &str) -> AdminError {
    AdminError::Refused(reason.into())
}
