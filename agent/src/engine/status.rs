//! The status of each setting as users see it, for `get`, `explain`, the metrics and the probes.

use cgwarden_model::{
    identity::{Level, ManagedId},
    policy::Manager,
    setting::{self, Key, Status},
};

use super::state::State;
use crate::{
    ledger::{Container, Managed, Pod},
    plan,
};

pub const OOM_SCORE_ADJ: &str = "oom_score_adj";

/// A setting that no cgroup file holds: the OOM score adjustment, or a name in the runtime's
/// request that is not a setting at all.
pub struct FilelessSetting {
    pub name: String,
    pub desired: Option<String>,
    pub manager: Manager,
    pub status: Status,
}

/// Returns the status of each setting that is desired or still to be put back.
pub fn of_files(
    State { ledger, locations, rollouts, .. }: &State,
    id: &ManagedId,
) -> Vec<(Key, Status)> {
    let Some(managed) = ledger.get(id) else { return Vec::new() };
    let cgroup = managed.cgroup();
    let with_status = |key: Key| {
        let status = match locations.problem(id) {
            Some(problem) => setting::State::Unresolved.because(problem),
            None => cgroup.status(&key)?,
        };
        let status = match managed.pod() {
            Some(pod) => rollouts.explain_gated(&pod.uid, cgroup.desired().get(&key), status),
            None => status,
        };
        Some((key, status))
    };
    cgroup.keys().into_iter().filter_map(with_status).collect()
}

pub fn without_files(state: &State, pod: &Pod, container: &Container) -> Vec<FilelessSetting> {
    let refused = container.runtime.stray_refusals().map(|(name, reason)| FilelessSetting {
        name: name.clone(),
        desired: None,
        manager: Manager::Runtime,
        status: setting::State::Refused.because(reason),
    });
    let created_with = container.runtime.oom_score_adj;
    let claimed = state.context.oom_score_adj(&pod.subject(Level::Container(&container.name)));
    let score =
        claimed.or(created_with.map(|score| (Manager::Runtime, score))).map(|(manager, score)| {
            let status = if created_with == Some(score) {
                setting::State::Enforced.into()
            } else if container.runtime.bypasses_proxy
                && state.context.connections().nri_ignores_oom_score
            {
                setting::State::Ineffective.because(
                    "the runtime's NRI is older than 0.7, and ignores it; upgrade the runtime",
                )
            } else {
                setting::State::Deferred.because("it is only set when a container is created")
            };
            FilelessSetting {
                name: OOM_SCORE_ADJ.into(),
                desired: Some(score.to_string()),
                manager,
                status,
            }
        });
    refused.chain(score).chain(denial(state, container)).collect()
}

/// Returns how a policy's `onForeignWrite: Deny` fares for a container.
fn denial(state: &State, Container { id, cgroup, .. }: &Container) -> Option<FilelessSetting> {
    let manager = Manager::Policy(cgroup.denied_by()?.clone());
    let is_listed = state.denials.has_files_of(&ManagedId::Container(id.clone()))
        || plan::denied_files(cgroup, state.context.mode()).is_empty();
    let status = match state.denials.outcome() {
        Some(Err(reason)) => setting::State::Unsupported
            .because(format!("foreign writes are only repaired: {reason}")),
        _ if cgroup.is_paused() => setting::State::Paused.because("an operator has paused it"),
        Some(Ok(())) if is_listed => setting::State::Enforced.into(),
        _ => setting::State::Pending.into(),
    };
    let (name, desired) = ("onForeignWrite".into(), Some("Deny".into()));
    Some(FilelessSetting { name, desired, manager, status })
}

/// Returns the state of every setting of a cgroup, apart from those that need no attention.
pub fn states(state: &State, id: &ManagedId) -> Vec<setting::State> {
    let fileless = match state.ledger.get(id) {
        Some(Managed::Container(pod, container)) => without_files(state, pod, container),
        Some(Managed::Tier(_) | Managed::Pod(_)) | None => Vec::new(),
    };
    let cgroup = state.ledger.cgroup(id);
    let of_files = of_files(state, id)
        .into_iter()
        .filter(|(key, _)| cgroup.is_some_and(|cgroup| !cgroup.needs_no_attention(key)))
        .map(|(_, status)| status.state);
    of_files.chain(fileless.into_iter().map(|setting| setting.status.state)).collect()
}

/// Returns the settings that a restore has not put back yet.
pub fn unrestored(State { ledger, locations, .. }: &State, id: &ManagedId) -> Vec<Key> {
    use setting::State::{Enforced, Ineffective, Unsupported};
    let Some(cgroup) = ledger.cgroup(id) else { return Vec::new() };
    if locations.dirs(id).is_empty() {
        return Vec::new();
    }
    let is_open = |key: &Key| {
        cgroup
            .status(key)
            .is_some_and(|status| !matches!(status.state, Enforced | Ineffective | Unsupported))
    };
    let changed =
        cgroup.settings().filter(|(key, setting)| setting.known.needs_restoring() && is_open(key));
    changed.map(|(key, _)| key.clone()).collect()
}

/// Returns the name of the cgroup's systemd unit, if its properties may still differ from the files.
pub fn unsynced_unit(
    State { ledger, locations, systemd, .. }: &State,
    id: &ManagedId,
) -> Option<String> {
    systemd.pending_unit(ledger.cgroup(id)?, locations.dirs(id)).map(Into::into)
}
