//! What the CRI client and the NRI plugin ask of the engine, apart from the runtime's events.

use cgwarden_model::{
    event::Trigger,
    identity::{ContainerId, Name},
};

use super::{
    denial,
    handle::Engine,
    observe::CRI_LIST_DELAY,
    state::{CriRequest, State, TimerKey},
};
use crate::clock::Time;

/// Ends when there may be something to ask CRI.
pub async fn wait_for_request(engine: &Engine) {
    engine.read(|state| state.cri.wakeup()).notified().await;
}

/// Returns what to ask CRI, and the start time that goes with the answers in `Via::Cri`.
pub fn take_request(engine: &Engine) -> (CriRequest, Time) {
    engine.update(|state, now| (state.cri.take(), now))
}

/// Has CRI asked about every container soon, because it did not answer a hook's query in time.
pub fn query_all_later(engine: &Engine) {
    engine.update(|state, now| {
        state.schedule.set_timer_by(TimerKey::QueryAllContainers, now + CRI_LIST_DELAY)
    });
}

/// Whether a container is tracked, or has ended lately.
pub fn is_known(engine: &Engine, id: &ContainerId) -> bool {
    engine.read(|State { ledger, .. }| {
        ledger.container(id.as_str()).is_some() || ledger.ended(id.as_str()).is_some()
    })
}

pub fn set_has_cri(engine: &Engine, has_cri: bool) {
    engine.update(|state, _| state.context.edit_connections().cri = has_cri);
}

/// Takes in the name that the runtime gives itself, over NRI or CRI.
pub fn set_runtime_name(engine: &Engine, name: &str) {
    engine.update(|state, now| {
        state.context.edit_connections().is_cri_o = name == "cri-o";
        // A runtime that has just started may be in another cgroup.
        denial::look_again(state, now);
    });
}

pub fn set_nri_ignores_oom_score(engine: &Engine, ignores: bool) {
    engine.update(|state, _| state.context.edit_connections().nri_ignores_oom_score = ignores);
}

/// Lets the agent be ready without NRI. A socket that a runtime has left behind may never answer.
pub fn give_up_waiting_for_nri(engine: &Engine, reason: &str) {
    engine.update(|State { journal, readiness, .. }, _| {
        readiness.set_nri_problem(None);
        let message =
            format!("the agent is ready without NRI, and keeps trying to connect: {reason}");
        journal.warn(Name::default(), message);
    });
}

/// Notes that the NRI plugin is connected, or why it is not. The agent is not ready while it is not.
pub fn set_nri(engine: &Engine, connection: Result<(), String>) {
    engine.metrics().connected("nri", connection.is_ok());
    engine.update(|state, now| {
        if connection.is_ok() {
            denial::look_again(state, now);
        }
        let State { ledger, context, schedule, journal, cri, readiness, .. } = state;
        let was_connected =
            std::mem::replace(&mut context.edit_connections().nri, connection.is_ok());
        match &connection {
            // The runtime's events may have been missed while the plugin was away.
            Ok(()) => {
                cri.query_all();
                schedule.rescan(ledger, Trigger::Sweep);
            }
            Err(reason) if was_connected => {
                cri.list_unknown();
                journal.warn(Name::default(), format!("lost the connection to NRI: {reason}"));
            }
            Err(_) => {}
        }
        readiness.set_nri_problem(connection.err());
    });
}
