//! What `get` and `explain` show.

use cgwarden_proto::admin::{Container as ContainerView, Drift, ExplainResponse, Setting};

use super::{Engine, core::Core};
use crate::{
    identity::{Target, UnitId},
    ledger::{Container, Pod, WindowKind},
    plan,
    policy::Manager,
    setting::{Curve, File, Key, Settings, State, Status, Value, nearest, quote, v1},
};

const OOM_SCORE_ADJ: &str = "oom_score_adj";

/// A target that names no one pod or container.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(String);

/// One setting, before its file is read.
struct Row {
    file: String,
    key: Option<Key>,
    wanted: Option<String>,
    managers: Vec<Manager>,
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

    pub fn explain(&self, target: &Target) -> Result<ExplainResponse, NotFound> {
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
        };
        let describe = |id: &UnitId| {
            let window = core
                .ledger
                .unit(id)
                .and_then(|unit| unit.window)
                .map(|window| window.kind.name().to_owned());
            (core.ledger.name(id), core.levels(id).to_vec(), window, core.rows(id))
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
                    managers: row.managers.iter().map(ToString::to_string).collect(),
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
        let read =
            |level: &String| Some((level.clone(), self.0.tree.read(level, key).value()?.clone()));
        let Some((level, actual)) = levels.iter().rev().find_map(read) else { return (None, None) };
        let ancestors = if plan::depends_on_ancestors(key.file, &node) {
            self.0.ancestors(&level, key)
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
        self.rows(id).into_iter().filter_map(|row| row.status).map(|status| status.state)
    }

    fn view(&self, id: &UnitId) -> Option<ContainerView> {
        let (pod, container) = self.ledger.family(id)?;
        let container = container?;
        let worst = self.states(id).max();
        let state = match self.places.get(id) {
            Some(place) if place.problem.is_some() => State::Unresolved.name(),
            _ if container.unit.is_in(WindowKind::Start) => "starting",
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

    fn rows(&self, id: &UnitId) -> Vec<Row> {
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
            // Shares are shown as the weight that meets them, whichever curve that is on.
            let wanted = wanted.map(|wanted| match found {
                Some(found)
                    if matches!(wanted, Value::Shares(_)) && key.file.is_met(wanted, found, 1) =>
                {
                    found.clone()
                }
                Some(found) => wanted.or(found),
                None => wanted.clone(),
            });
            Some(Row {
                file: key.file.to_string(),
                wanted: wanted.map(|value| key.print(&value, self.ledger.curve())),
                managers: want.map(|want| want.managers.clone()).unwrap_or_default(),
                status: Some(
                    problem
                        .map(|problem| State::Unresolved.because(problem))
                        .or_else(|| unit.status(&key))?,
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
                managers: vec![Manager::Runtime],
                status: None,
            }));
        }
        rows
    }

    fn rows_without_file(&self, pod: &Pod, container: &Container) -> Vec<Row> {
        let row = |file: &str, wanted, manager, status| Row {
            file: file.into(),
            key: None,
            wanted,
            managers: vec![manager],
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

    /// The pod that a target is in, and what it covers there.
    fn find(&self, target: &Target) -> Result<(&Pod, Vec<UnitId>), NotFound> {
        let families = || {
            self.ledger
                .containers()
                .filter_map(|container| Some((self.ledger.pod(&container.pod)?, container)))
        };
        let only = |(pod, container): (_, &Container)| {
            (pod, vec![UnitId::Container(container.id.clone())])
        };
        let (found, typed) = match target {
            Target::IdPrefix(prefix) => {
                let matches: Vec<_> = families()
                    .filter(|(_, container)| container.id.as_str().starts_with(prefix))
                    .collect();
                let exact = matches.iter().find(|(_, container)| container.id.as_str() == prefix);
                if matches.len() > 1 && exact.is_none() {
                    return Err(NotFound(format!(
                        "{} containers have an id that starts with {}",
                        matches.len(),
                        quote(prefix)
                    )));
                }
                (exact.or(matches.first()).copied().map(only), prefix.clone())
            }
            Target::Named { namespace, pod, container: None } => {
                // A pod that was made again under its name can overlap with the old one.
                let named = self
                    .ledger
                    .pods()
                    .filter(|known| known.namespace == *namespace && known.name == *pod);
                let newest = named.max_by_key(|pod| {
                    pod.containers
                        .iter()
                        .filter_map(|id| self.ledger.container(id.as_str()))
                        .map(|c| c.give_up)
                        .max()
                });
                (
                    newest.map(|pod| (pod, self.ledger.family_ids(&pod.uid))),
                    format!("{namespace}/{pod}"),
                )
            }
            Target::Named { namespace, pod, container: Some(name) } => {
                let named = families().filter(|(known, container)| {
                    known.namespace == *namespace && known.name == *pod && container.name == *name
                });
                (
                    named.max_by_key(|(_, container)| container.give_up).map(only),
                    format!("{namespace}/{pod}/{name}"),
                )
            }
        };
        found.ok_or_else(|| {
            let pods = self.ledger.pods().map(|pod| format!("{}/{}", pod.namespace, pod.name));
            let containers = families().map(|(pod, container)| {
                format!("{}/{}/{}", pod.namespace, pod.name, container.name)
            });
            let hint = nearest(&typed, pods.chain(containers))
                .map(|name| format!("; did you mean {}?", quote(&name)));
            NotFound(format!(
                "nothing on this node is {}{}",
                quote(&typed),
                hint.unwrap_or_default()
            ))
        })
    }
}
