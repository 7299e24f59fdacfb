//! What other claims would do, worked out by the real planner and without a write.

use cgwarden_model::{
    identity::ManagedId,
    policy::{Catalog, Loaded, Manager},
    setting::{Invalid, Key, State},
};
use cgwarden_proto::admin::Change;

use super::{Denial, Engine, Shared, core::Core, now, survey::Depth};
use crate::{
    ledger::{Unit, Want, Wanted, World},
    plan::{self, Action, Pass},
};

impl Engine {
    /// What these documents would change, in place of the policies of the same names. An agent in
    /// audit mode answers as if it enforced.
    pub fn diff(&self, files: Vec<Loaded>) -> Result<Vec<Change>, Denial> {
        let (given, problems) = Catalog::default().reloaded(files);
        if !problems.is_empty() {
            let problems: Vec<_> =
                problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
            return Err(Invalid(problems.join("; ")).into());
        }
        let (world, ids) = {
            let core = self.0.lock();
            (core.world.clone(), core.ledger.unit_ids())
        };
        let catalog = world.catalog.overlaid(&given);
        let node = self.0.tree.node(catalog.devices(), &self.0.config.host_root).into();
        let world = World { catalog, node, audit: false, pause: None, skips_gates: true, ..world };
        let named: Vec<Manager> = given.policies().iter().map(|policy| policy.manager()).collect();
        let is_named = |want: Option<&Want>| {
            want.is_some_and(|want| want.stack.iter().any(|(manager, _)| named.contains(manager)))
        };
        let of_unit = |id: &ManagedId| {
            let core = self.0.lock();
            let (pod, unit) =
                core.ledger.family(id).map(|(pod, _)| pod).zip(core.ledger.unit(id))?;
            let wanted = world.in_files(core.ledger.claims(id, &world, &pod.operators));
            let is_about = |key: &Key| is_named(wanted.get(key)) || is_named(unit.wanted.get(key));
            let mut changes = self.0.preview(&core, id, &world, &wanted, is_about);
            changes.retain(|change| {
                change.from != change.to || change.state != State::Enforced.name()
            });
            Some(changes)
        };
        let mut changes: Vec<_> = ids.iter().filter_map(of_unit).flatten().collect();
        changes.sort_by(|a, b| {
            (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container))
        });
        Ok(changes)
    }
}

impl Shared {
    /// One entry for each setting that passes `is_about`, and whose claims in `wanted` are new or
    /// that is still to be put back.
    pub(super) fn preview(
        &self,
        core: &Core,
        id: &ManagedId,
        world: &World,
        wanted: &Wanted,
        is_about: impl Fn(&Key) -> bool,
    ) -> Vec<Change> {
        let Some(real) = core.ledger.unit(id) else { return Vec::new() };
        let unit = Unit {
            wanted: wanted.clone(),
            settled: real.settled.clone(),
            baselines: real.baselines.clone(),
            untouched: real.untouched.clone(),
            is_paused: real.is_paused && world.pause == core.world.pause,
            ..Unit::default()
        };
        let pass = Pass { world, ..core.pass(now(), false) };
        let mut targets = plan::targets(&unit, unit.keys(), pass);
        targets.retain(|target| {
            let key = &target.key;
            is_about(key)
                && !key.file.is_reservation()
                && (target.releases || wanted.get(key) != real.wanted.get(key))
        });
        let values = targets.iter().map(|target| (&target.key, target.value.as_ref()));
        let survey = self.tree.survey(core.levels(id), values, &world.node, &Depth::All);
        let name = core.ledger.name(id);
        let change = |decision: plan::Decision| {
            let (key, found) = (&decision.target.key, decision.found.as_ref());
            let unmet = wanted.get(key).and_then(|want| want.unmet.as_deref());
            let (value, manager) = match unmet {
                Some(unmet) => (unmet.value.as_ref(), Some(&unmet.manager)),
                None if decision.action == Action::Keep => {
                    (found, decision.target.manager.as_ref())
                }
                None => (decision.target.value.as_ref(), decision.target.manager.as_ref()),
            };
            let status = match (unmet, &decision.action) {
                (Some(unmet), _) => unmet.status.clone(),
                (_, Action::Hold(status) | Action::Retry(status)) => status.clone(),
                _ => plan::prospect(&decision, &survey, &world.node),
            };
            Change {
                namespace: name.namespace.clone().unwrap_or_default(),
                pod: name.pod.clone().unwrap_or_default(),
                container: name.container.clone(),
                file: key.file.to_string(),
                from: found.map(|value| key.print(value, pass.curve)),
                to: value.map(|value| key.print(&value.or(found.unwrap_or(value)), pass.curve)),
                manager: manager.map(ToString::to_string),
                state: status.state.name().into(),
                reason: status.reason,
            }
        };
        plan::judge(&unit, None, &targets, &survey, pass).into_iter().map(change).collect()
    }
}
