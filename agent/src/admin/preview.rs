//! Dry runs: what other claims would change, worked out by the real planner without a write.

use std::{collections::HashMap, sync::Arc};

use cgwarden_model::{
    identity::{ManagedId, Name},
    setting::{Curve, Key, Node, Reading, Settings},
};
use cgwarden_proto::admin::Change;

use crate::{
    cgroup::{ManagedDir, Tree},
    claims::{self, DryRun},
    clock::Time,
    engine::{
        read::{self, Ancestors},
        state::State,
    },
    ledger::{CgroupState, Desired},
    plan::{self, Action, Decision, Observed, PlanContext, Resizer, Target},
};

/// A snapshot of one cgroup with the desired values that it would have.
pub struct Preview {
    name: Name,
    dirs: Vec<ManagedDir>,
    cgroup: CgroupState,
    /// The settings whose claims would be new, or that are still to be put back.
    targets: Vec<Target>,
    node: Arc<Node>,
    mode: plan::Mode,
    curve: Curve,
    now: Time,
}

/// The values that a dry run would write, by directory. Ancestors' decide their children's states.
#[derive(Default)]
pub struct ComingValues(HashMap<String, Settings>);

impl ComingValues {
    fn add(&mut self, directory: &str, decisions: &[Decision]) {
        let written = decisions.iter().filter(|decision| decision.action == Action::Write);
        let values =
            written.filter_map(|one| Some((one.target.key.clone(), one.target.value.clone()?)));
        self.0.insert(directory.into(), values.collect());
    }

    /// Replaces what was read of the ancestors, and of a v1 parent, with what they would hold.
    fn apply(&self, tree: &Tree, own: &str, targets: &[Target], observed: &mut Observed) {
        let value = |directory: &str, key: &Key| {
            let own_target = targets.iter().find(|target| directory == own && target.key == *key);
            let coming = own_target
                .map_or_else(|| self.0.get(directory)?.get(key), |one| one.value.as_ref());
            coming.cloned().or_else(|| tree.value(directory, key))
        };
        for (key, ancestors) in observed.ancestors.iter_mut() {
            *ancestors = read::ancestor_values_by(own, key, value);
        }
        let parent = own.rsplit_once('/').and_then(|(parent, _)| self.0.get(parent));
        for (key, reading) in observed.parent.iter_mut() {
            if let Some(value) = parent.and_then(|values| values.get(key)) {
                *reading = Reading::Value(value.clone());
            }
        }
    }
}

impl Preview {
    /// Takes the snapshot as if the dry run's claims were in force. `is_about` picks settings by their
    /// key, and by their present and coming claims.
    pub fn new(
        state: &State,
        id: &ManagedId,
        dry_run: &mut DryRun<'_>,
        is_about: impl Fn(&Key, [Option<&Desired>; 2]) -> bool,
    ) -> Option<Self> {
        let (managed, context, now) = (state.ledger.get(id)?, dry_run.context, dry_run.now);
        let (real, curve) = (managed.cgroup(), state.ledger.curve());
        let desired = dry_run.desired(&state.ledger, managed);
        let is_paused = real.is_paused() && context.mode().pause == state.context.mode().pause;
        let cgroup = real.for_preview(claims::in_node_files(desired, context.node()), is_paused);
        let mut targets = plan::targets(&cgroup, cgroup.keys(), context.plan_context(curve, now));
        targets.retain(|Target { key, releases, .. }| {
            let (present, coming) = (real.desired().get(key), cgroup.desired().get(key));
            is_about(key, [present, coming])
                && !key.file.is_reservation()
                && (*releases || present != coming)
        });
        let (dirs, node) = (state.locations.dirs(id).to_vec(), Arc::clone(context.node()));
        Some(Self {
            name: managed.name(),
            dirs,
            cgroup,
            targets,
            node,
            mode: context.mode(),
            curve,
            now,
        })
    }

    /// Reads the files, and returns what a reconcile would do with each setting. `above` has the
    /// values that the ancestors would get, and this cgroup's are added to it.
    pub fn changes(&self, tree: &Tree, above: &mut ComingValues) -> Vec<Change> {
        let Self { dirs, cgroup, targets, node, mode, curve, now, .. } = self;
        let values = targets.iter().map(|target| (&target.key, target.value.as_ref()));
        let mut observed = read::read_files(tree, dirs, values, node, &Ancestors::All);
        let context = PlanContext {
            node,
            mode: *mode,
            connections: plan::Connections::default(),
            curve: *curve,
            now: *now,
            closes_window: false,
            unsettled_above: &[],
        };
        if let Some(own) = dirs.first() {
            above.apply(tree, own, targets, &mut observed);
        }
        let decisions = plan::decide(cgroup, Resizer::Nobody, targets, &observed, context);
        if let Some(own) = dirs.first() {
            above.add(own, &decisions);
        }
        decisions.iter().map(|decision| self.change(decision, &observed, context)).collect()
    }

    /// Whether no setting would get other claims.
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    fn change(&self, decision: &Decision, observed: &Observed, context: PlanContext<'_>) -> Change {
        let (Decision { target, action, .. }, found) = (decision, decision.found.as_ref());
        let key = &target.key;
        let unmet = self.cgroup.desired().get(key).and_then(|desired| desired.unmet.as_deref());
        let (value, manager) = match unmet {
            Some(unmet) => (unmet.value.as_ref(), Some(&unmet.manager)),
            None if *action == Action::Keep => (found, target.manager.as_ref()),
            None => (target.value.as_ref(), target.manager.as_ref()),
        };
        let status = match (unmet, action) {
            (Some(unmet), _) => unmet.status.clone(),
            (_, Action::Skip(status) | Action::Retry(status)) => status.clone(),
            _ => plan::expected_status(decision, observed, context),
        };
        Change {
            namespace: self.name.namespace.clone().unwrap_or_default(),
            pod: self.name.pod.clone().unwrap_or_default(),
            container: self.name.container.clone(),
            tier: self.name.tier.clone(),
            file: key.file.to_string(),
            from: found.map(|value| key.print(value, self.curve)),
            to: value.map(|value| key.print(&value.or(found.unwrap_or(value)), self.curve)),
            manager: manager.map(ToString::to_string),
            state: status.state.name().into(),
            reason: status.reason,
        }
    }
}

/// Replaces the state that each change was expected to have with the state that it has now.
pub fn update_states(state: &State, id: &ManagedId, changes: &mut [Change]) {
    for (key, setting) in state.ledger.cgroup(id).into_iter().flat_map(CgroupState::settings) {
        let is_same_line = |change: &Change| {
            key.line
                .as_deref()
                .is_none_or(|line| change.to.as_ref().is_some_and(|to| to.starts_with(line)))
        };
        for change in changes
            .iter_mut()
            .filter(|change| change.file == key.file.to_string() && is_same_line(change))
        {
            change.state = setting.status.state.name().into();
            change.reason.clone_from(&setting.status.reason);
        }
    }
}
