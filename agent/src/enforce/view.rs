//! What `get` and `explain` show.

use cgwarden_proto::admin::{
    Claim as ClaimView, Container as ContainerView, Drift, ExplainResponse, Setting,
};

use super::{Denial, Engine, core::Core, date, policies::rivalry};
use crate::{
    identity::{Target, UnitId},
    ledger::{Container, Pause, Pod, Time, WindowKind},
    plan,
    policy::Manager,
    setting::{Curve, File, Key, Settings, State, Status, Value, v1},
};

const OOM_SCORE_ADJ: &str = "oom_score_adj";

/// One setting, before its file is read.
struct Row {
    file: String,
    key: Option<Key>,
    wanted: Option<String>,
    claims: Vec<ClaimView>,
    /// `None` for a file of kubelet's that is only shown.
    status: Option<Status>,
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

    pub fn explain(&self, target: &Target) -> Result<ExplainResponse, Denial> {
        let core = self.0.lock();
        let (pod, ids) = core.find(target)?;
        let curve = core.ledger.curve();
        let print = |settings: &Settings| {
            settings.iter().map(|(key, value)| (key.to_string(), key.print(value, curve))).collect()
        };
        let mut response = ExplainResponse {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            uid: pod.uid.to_string(),
            cgroup: pod.path.as_ref().map(|path| format!("/{}", path.as_str())),
            containers: ids.iter().filter_map(|id| core.view(id)).collect(),
            settings: Vec::new(),
            sandbox_resources: print(&pod.sandbox_resources),
            sandbox_overhead: print(&pod.sandbox_overhead),
            warnings: ids
                .iter()
                .flat_map(|id| core.warnings(id))
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect(),
        };
        let describe = |id: &UnitId| {
            let window = core
                .ledger
                .unit(id)
                .and_then(|unit| unit.window)
                .map(|window| window.kind.name().to_owned());
            (core.ledger.name(id), core.levels(id).to_vec(), window, core.rows(id, true))
        };
        let units: Vec<_> = ids.iter().map(describe).collect();
        drop(core);

        let drifts = self.0.store.last_drifts(&response.uid).unwrap_or_default();
        for (name, levels, window, rows) in units {
            let id = name.id.map(|id| id.to_string());
            for row in rows {
                let (actual, effective) = self.read_row(&row, &levels, curve);
                let last_drift = drifts.iter().find(|event| {
                    event["id"].as_str() == id.as_deref() && event["file"] == row.file
                });
                response.settings.push(Setting {
                    container: name.container.clone(),
                    id: id.clone(),
                    device: row.key.and_then(|key| key.line).map(Into::into),
                    file: row.file,
                    wanted: row.wanted,
                    actual,
                    effective,
                    managers: row.claims.iter().map(|claim| claim.manager.clone()).collect(),
                    claims: row.claims,
                    state: row
                        .status
                        .as_ref()
                        .map_or("followed", |status| status.state.name())
                        .into(),
                    reason: row.status.and_then(|status| status.reason),
                    last_drift: last_drift.and_then(drift),
                    window: window.clone(),
                });
            }
        }
        Ok(response)
    }

    /// What the innermost directory that has the file holds, and what that comes to.
    fn read_row(
        &self,
        row: &Row,
        levels: &[String],
        curve: Curve,
    ) -> (Option<String>, Option<String>) {
        let Some(key) = &row.key else {
            let first = levels
                .first()
                .filter(|_| row.file == OOM_SCORE_ADJ)
                .and_then(|level| self.0.tree.processes(level).next());
            let score = first.and_then(|pid| {
                procfs::process::Process::new(pid.try_into().ok()?).ok()?.oom_score_adj().ok()
            });
            return (score.map(|score| score.to_string()), score.map(|score| score.to_string()));
        };
        let node = std::sync::Arc::clone(&self.0.lock().world.node);
        let read = |level: &String| Some((level.clone(), self.0.tree.value(level, key)?));
        let Some((level, actual)) = levels.iter().rev().find_map(read) else { return (None, None) };
        let ancestors = if plan::depends_on_ancestors(key.file, &node) {
            self.0.tree.ancestors(&level, key)
        } else {
            Vec::new()
        };
        let effective = match plan::effective(&actual, &ancestors) {
            Value::Ids(ids) if ids.is_empty() && key.file == File::Cpus => {
                Value::Ids(node.cpus.clone())
            }
            Value::Ids(ids) if ids.is_empty() && key.file == File::Mems => {
                Value::Ids(node.mems.clone())
            }
            effective => effective,
        };
        (Some(key.print(&actual, curve)), Some(key.print(&effective, curve)))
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

fn drift(event: &serde_json::Value) -> Option<Drift> {
    let text = |value: &serde_json::Value| value.as_str().map(str::to_owned);
    Some(Drift {
        time: text(&event["time"])?,
        found: text(&event["found"])?,
        writer: text(&event["writer"]["comm"]),
    })
}

impl Core {
    /// The state of each wanted setting.
    pub fn states(&self, id: &UnitId) -> impl Iterator<Item = State> + use<> {
        self.rows(id, false).into_iter().filter_map(|row| row.status).map(|status| status.state)
    }

    pub fn view(&self, id: &UnitId) -> Option<ContainerView> {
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
    fn rows(&self, id: &UnitId, with_claims: bool) -> Vec<Row> {
        let Some((pod, container)) = self.ledger.family(id) else { return Vec::new() };
        let unit = container.map_or(&pod.unit, |container| &container.unit);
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
    fn show(&self, key: &Key, value: &Value, found: Option<&Value>) -> String {
        let met = found
            .filter(|found| matches!(value, Value::Shares(_)) && key.file.is_met(value, found, 1));
        key.print(
            &met.cloned().unwrap_or_else(|| value.or(found.unwrap_or(value))),
            self.ledger.curve(),
        )
    }

    /// Every claim on one of this node's files, the highest first.
    fn stack(&self, id: &UnitId, key: &Key, found: Option<&Value>) -> Vec<ClaimView> {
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

    fn warnings(&self, id: &UnitId) -> Vec<String> {
        let Some(((pod, container), unit)) = self.ledger.family(id).zip(self.ledger.unit(id))
        else {
            return Vec::new();
        };
        let paused = |what: &str, end: Time| {
            format!(
                "{what} is paused until {}",
                if end == Time::MAX { "it is resumed".into() } else { date(end) }
            )
        };
        let of_node = self.world.pause.map(|pause| match pause {
            Pause::Until(end) => paused("the node", end),
            Pause::Restored => {
                "the node is restored, so only the runtime's claims count until it is resumed"
                    .into()
            }
        });
        let is_ours = |name: &str| {
            name.is_empty() || container.is_some_and(|container| container.name == name)
        };
        let own = pod
            .pauses
            .iter()
            .filter(|(name, _)| is_ours(name))
            .map(|(name, end)| paused(if name.is_empty() { "the pod" } else { name }, *end));
        let frozen = self
            .ledger
            .local(pod, container)
            .frozen
            .iter()
            .map(|frozen| format!("{} is immutable", frozen.file));
        let rivals = unit.wanted.iter().filter_map(|(key, want)| rivalry(key, want));
        of_node
            .into_iter()
            .chain(own)
            .chain(frozen)
            .chain(rivals)
            .chain(self.rollouts.notes(&pod.uid))
            .chain(self.floor_notes(pod, container))
            .collect()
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
