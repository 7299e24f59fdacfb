//! What `explain` adds to the rows of settings: what the files hold, the history and warnings.

use cgwarden_model::{
    identity::{ManagedId, Target},
    setting::{Curve, File, Settings, Value},
};
use cgwarden_proto::admin::{Drift, ExplainResponse, Setting};

use super::{
    Denial, Engine,
    core::Core,
    date,
    policies::rivalry,
    view::{OOM_SCORE_ADJ, Row},
};
use crate::{
    ledger::{Pause, Time},
    plan,
};

impl Engine {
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
        let describe = |id: &ManagedId| {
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

fn drift(event: &serde_json::Value) -> Option<Drift> {
    let text = |value: &serde_json::Value| value.as_str().map(str::to_owned);
    Some(Drift {
        time: text(&event["time"])?,
        found: text(&event["found"])?,
        writer: text(&event["writer"]["comm"]),
    })
}

impl Core {
    fn warnings(&self, id: &ManagedId) -> Vec<String> {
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
}
