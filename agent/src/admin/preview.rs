//! Dry runs: what other claims would change, worked out by the real planner without a write.
//! `cgwarden diff` is one of them.

use std::sync::Arc;

use cgwarden_model::{
    identity::{ManagedId, Name},
    policy::{Catalog, Loaded, Manager},
    setting::{self, Curve, Invalid, Key, Node},
};
use cgwarden_proto::admin::Change;

use super::error::AdminError;
use crate::{
    cgroup::{ManagedDir, Tree},
    claims::{self, NodeContext},
    clock::Time,
    engine::{
        Engine,
        read::{self, Ancestors},
        state::State,
    },
    ledger::{CgroupState, Desired, OperatorClaims},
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

impl Preview {
    /// Takes the snapshot as if `context` were in force, and `operators` if they are given.
    /// `is_about` picks settings by their key, and by their present and coming claims.
    pub fn new(
        state: &State,
        id: &ManagedId,
        context: &NodeContext,
        operators: Option<&OperatorClaims>,
        now: Time,
        is_about: impl Fn(&Key, [Option<&Desired>; 2]) -> bool,
    ) -> Option<Self> {
        let managed = state.ledger.get(id)?;
        let (real, curve) = (managed.cgroup(), state.ledger.curve());
        let operators = operators.unwrap_or(&managed.pod().operators);
        let desired = claims::desired_with(&state.ledger, context, managed, operators, now);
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

    /// Reads the files, and returns what a reconcile would do with each setting.
    pub fn changes(&self, tree: &Tree) -> Vec<Change> {
        let Self { dirs, cgroup, targets, node, mode, curve, now, .. } = self;
        let values = targets.iter().map(|target| (&target.key, target.value.as_ref()));
        let observed = read::read_files(tree, dirs, values, node, &Ancestors::All);
        let connections = plan::Connections::default();
        let context = PlanContext {
            node,
            mode: *mode,
            connections,
            curve: *curve,
            now: *now,
            closes_window: false,
        };
        let decisions = plan::decide(cgroup, Resizer::Nobody, targets, &observed, context);
        decisions.iter().map(|decision| self.change(decision, &observed)).collect()
    }

    fn change(&self, decision: &Decision, observed: &Observed) -> Change {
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
            _ => plan::expected_status(decision, observed, &self.node),
        };
        Change {
            namespace: self.name.namespace.clone().unwrap_or_default(),
            pod: self.name.pod.clone().unwrap_or_default(),
            container: self.name.container.clone(),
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

/// Returns what these documents would change, in place of the policies of the same names. An agent
/// in audit mode answers as if it enforced.
pub fn diff(engine: &Engine, files: Vec<Loaded>) -> Result<Vec<Change>, AdminError> {
    let (given, problems) = Catalog::default().reloaded(files);
    if !problems.is_empty() {
        let problems: Vec<_> =
            problems.iter().map(|(origin, problem)| problem.in_file(origin)).collect();
        return Err(Invalid(problems.join("; ")).into());
    }
    let (context, ids) = engine.read(|state| (state.context.clone(), state.ledger.ids()));
    let catalog = context.catalog().overlaid(&given);
    let node = engine.read_node(&catalog.devices().cloned().collect());
    let (context, now) = (context.as_if_enforcing(catalog, node), engine.clock().now());
    let named: Vec<Manager> = given.policies().iter().map(|policy| policy.manager()).collect();
    let is_named = |_: &Key, both: [Option<&Desired>; 2]| {
        both.into_iter()
            .flatten()
            .flat_map(|desired| &desired.stack)
            .any(|(manager, _)| named.contains(manager))
    };
    let preview = |id| engine.read(|state| Preview::new(state, id, &context, None, now, is_named));
    let mut changes: Vec<_> =
        ids.iter().filter_map(preview).flat_map(|one| one.changes(engine.tree())).collect();
    changes.retain(|change| {
        change.from != change.to || change.state != setting::State::Enforced.name()
    });
    changes.sort_by(|a, b| {
        (&a.namespace, &a.pod, &a.container).cmp(&(&b.namespace, &b.pod, &b.container))
    });
    Ok(changes)
}
