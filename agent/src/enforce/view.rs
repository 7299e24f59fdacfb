//! Each pod and container as rows of settings, for `get`, `explain` and the metrics.

use cgwarden_model::{
    identity::ManagedId,
    policy::Manager,
    setting::{File, Key, State, Status, Value, v1},
};
use cgwarden_proto::admin::{Claim as ClaimView, Container as ContainerView};

use super::{Engine, core::Core, date};
use crate::ledger::{Container, Pod, Time, WindowKind};

pub const OOM_SCORE_ADJ: &str = "oom_score_adj";

/// One setting, before its file is read.
pub struct Row {
    pub file: String,
    pub key: Option<Key>,
    pub wanted: Option<String>,
    pub claims: Vec<ClaimView>,
    /// `None` for a file of kubelet's that is only shown.
    pub status: Option<Status>,
}

impl Engine {
    pub fn containers(&self) -> Vec<ContainerView> {
        let core = self.0.lock();
        let mut views: Vec<_> =
            core.ledger.unit_ids().iter().filter_map(|id| core.view(id)).collect();
        views.sort_by(|a, b| {
            (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container))
        });
        views
    }
}

fn sole(manager: &Manager, value: Option<String>) -> ClaimView {
    ClaimView {
        manager: manager.to_string(),
        value,
        owner: true,
        operation: operation(manager).into(),
        ..ClaimView::default()
    }
}

fn operation(manager: &Manager) -> &'static str {
    if *manager == Manager::Runtime { "Update" } else { "Apply" }
}

impl Core {
    /// The state of each wanted setting.
    pub fn states(&self, id: &ManagedId) -> impl Iterator<Item = State> + use<> {
        self.rows(id, false).into_iter().filter_map(|row| row.status).map(|status| status.state)
    }

    pub fn view(&self, id: &ManagedId) -> Option<ContainerView> {
        let (pod, container) = self.ledger.family(id)?;
        let container = container?;
        let worst = self.states(id).max();
        let state = match self.places.get(id) {
            Some(place) if place.problem.is_some() => State::Unresolved.name(),
            _ if container.unit.is_in(WindowKind::Start) => "starting",
            _ if container.unit.is_paused => State::Paused.name(),
            _ => worst.unwrap_or(State::Enforced).name(),
        };
        Some(ContainerView {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            container: container.name.clone(),
            id: container.id.to_string(),
            cgroup: self.levels(id).first().map(|directory| format!("/{directory}")),
            state: state.into(),
        })
    }

    /// The stacks of claims are the costly part, and only `explain` shows them.
    pub(super) fn rows(&self, id: &ManagedId, with_claims: bool) -> Vec<Row> {
        let Some((pod, container)) = self.ledger.family(id) else { return Vec::new() };
        let unit = pod.unit_of(container);
        let problem = self.places.get(id).and_then(|place| place.problem.as_ref());
        let row = |key: Key| {
            let want = unit.wanted.get(&key);
            let claimed = want.and_then(|want| want.claim.as_ref()).map(|claim| &claim.value);
            let wanted = match want.and_then(|want| want.unmet.as_ref()) {
                Some(unmet) => unmet.value.as_ref(),
                None => claimed.or_else(|| unit.baselines.get(&key)),
            };
            let found = unit.tracks.get(&key).and_then(|track| track.found.as_ref());
            Some(Row {
                file: key.file.to_string(),
                wanted: wanted.map(|value| self.show(&key, value, found)),
                claims: if with_claims { self.stack(id, &key, found) } else { Vec::new() },
                status: Some(
                    problem
                        .map(|problem| State::Unresolved.because(problem))
                        .or_else(|| unit.status(&key))
                        .map(|status| self.rollouts.detail(&pod.uid, want, status))?,
                ),
                key: Some(key),
            })
        };
        let mut rows: Vec<_> = unit.keys().into_iter().filter_map(row).collect();
        if let Some(container) = container {
            rows.extend(self.rows_without_file(pod, container));
        } else {
            let files = [File::CpuWeight, File::CpuMax, File::MemoryMax]
                .into_iter()
                .flat_map(|file| v1::files(file, &self.world.node));
            rows.extend(files.map(|file| Row {
                file: file.to_string(),
                key: Some(file.into()),
                wanted: None,
                claims: vec![sole(&Manager::Runtime, None)],
                status: None,
            }));
        }
        rows
    }

    /// Shares are shown as the weight that meets them, whichever curve that is on.
    pub(super) fn show(&self, key: &Key, value: &Value, found: Option<&Value>) -> String {
        let met = found
            .filter(|found| matches!(value, Value::Shares(_)) && key.file.is_met(value, found, 1));
        key.print(
            &met.cloned().unwrap_or_else(|| value.or(found.unwrap_or(value))),
            self.ledger.curve(),
        )
    }

    /// Every claim on one of this node's files, the highest first.
    fn stack(&self, id: &ManagedId, key: &Key, found: Option<&Value>) -> Vec<ClaimView> {
        let Some((pod, container)) = self.ledger.family(id) else { return Vec::new() };
        let Some(want) = self.ledger.unit(id).and_then(|unit| unit.wanted.get(key)) else {
            return Vec::new();
        };
        let print = |value: &Value| self.show(key, value, found);
        let in_force = want.claim.as_ref().map(|claim| print(&claim.value));
        let view = |(manager, value): &(Manager, Option<Value>)| {
            let is_for_file = |file| v1::files(file, &self.world.node).contains(&key.file);
            let mut holds = pod.operators.holds(container.map(|container| &*container.name));
            let hold = holds.find(|hold| {
                hold.manager() == *manager
                    && hold.key.line == key.line
                    && is_for_file(hold.key.file)
            });
            let value = value.as_ref().map(print);
            ClaimView {
                owner: value.is_some() && value == in_force,
                time: hold
                    .map(|hold| hold.since)
                    .or_else(|| self.since(manager, container))
                    .map(date),
                expires: hold.and_then(|hold| hold.until).map(date),
                reason: hold.and_then(|hold| hold.reason.clone()),
                ..sole(manager, value)
            }
        };
        want.stack.iter().map(view).collect()
    }

    /// When a manager other than an operator last changed its claims, if that is known.
    pub fn since(&self, manager: &Manager, container: Option<&Container>) -> Option<Time> {
        match manager {
            Manager::Policy(name) => self.policy_times.get(name).copied(),
            _ => container.map(|container| container.since),
        }
    }

    fn rows_without_file(&self, pod: &Pod, container: &Container) -> Vec<Row> {
        let row = |file: &str, wanted: Option<String>, manager, status| Row {
            file: file.into(),
            key: None,
            claims: vec![sole(&manager, wanted.clone())],
            wanted,
            status: Some(status),
        };
        let refused = container.runtime.stray_refusals();
        let mut rows: Vec<_> = refused
            .map(|(name, why)| row(name, None, Manager::Runtime, State::Refused.because(why)))
            .collect();
        let created_with = container.runtime.oom_score_adj;
        let claim = self.world.oom_score_adj(&pod.subject(Some(&container.name)));
        if let Some((manager, score)) =
            claim.or(created_with.map(|score| (Manager::Runtime, score)))
        {
            let status = if created_with == Some(score) {
                State::Enforced.into()
            } else {
                State::Deferred.because("it is only set when a container is created")
            };
            rows.push(row(OOM_SCORE_ADJ, Some(score.to_string()), manager, status));
        }
        rows
    }
}
