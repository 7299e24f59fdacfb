//! What has been reported about the policies, so that each finding is reported only once.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use cgwarden_model::{
    event::Detail,
    identity::Name,
    policy::{Catalog, Policy},
    setting::Key,
};

use super::journal::Journal;
use crate::{
    claims::NodeContext,
    clock::Time,
    ledger::{Desired, Managed},
};

/// One reload warns about this many new problems at most, and as many new notes.
const MAX_WARNINGS: usize = 200;

/// A policy that differs between two catalogs.
pub struct PolicyChange {
    policy: Arc<Policy>,
    /// `loaded`, `changed` or `removed`.
    action: &'static str,
}

impl PolicyChange {
    /// This compares whole policies, so call it without the engine's lock.
    pub fn between(old: &Catalog, new: &Catalog) -> Vec<Self> {
        let by_name = |catalog: &Catalog| -> HashMap<_, _> {
            let all = catalog.policies().iter();
            all.map(|policy| (Arc::clone(&policy.name), Arc::clone(policy))).collect()
        };
        let (before, after) = (by_name(old), by_name(new));
        let removed = old.policies().iter().filter(|policy| !after.contains_key(&policy.name));
        let fresh = new.policies().iter().filter_map(|policy| match before.get(&policy.name) {
            None => Some((policy, "loaded")),
            Some(before) => (before != policy).then_some((policy, "changed")),
        });
        let all = removed.map(|policy| (policy, "removed")).chain(fresh);
        all.map(|(policy, action)| Self { policy: Arc::clone(policy), action }).collect()
    }

    /// Returns a phrase such as "policy/web was changed".
    pub fn describe(&self) -> String {
        format!("policy/{} was {}", self.policy.name, self.action)
    }
}

#[derive(Default)]
pub struct PolicyStatus {
    /// Why documents could not be loaded.
    problems: BTreeSet<String>,
    /// What is odd about the documents that are in force.
    notes: BTreeSet<String>,
    /// When each policy was loaded or last changed.
    changed_at: HashMap<Arc<str>, Time>,
    /// The disagreements between policies that have been reported.
    rivalries: HashSet<String>,
    /// Whether the hook proxy would go on with a container that the agent refuses.
    proxy_ignores_refusals: bool,
}

impl PolicyStatus {
    /// Replaces the problems and notes of the last reload, and warns about the new ones.
    pub fn set_findings(
        &mut self,
        problems: BTreeSet<String>,
        notes: BTreeSet<String>,
        journal: &mut Journal,
    ) {
        for problem in problems.difference(&self.problems).take(MAX_WARNINGS) {
            let message = format!(
                "a policy is not loaded, and its last good version stays in force: {problem}"
            );
            journal.warn(Name::default(), message);
        }
        for note in notes.difference(&self.notes).take(MAX_WARNINGS) {
            journal.warn(Name::default(), note.clone());
        }
        (self.problems, self.notes) = (problems, notes);
    }

    pub fn problem_count(&self) -> usize {
        self.problems.len()
    }

    /// Reports the changes that have just been put in force.
    pub fn report_changes(
        &mut self,
        changes: &[PolicyChange],
        context: &NodeContext,
        journal: &mut Journal,
        now: Time,
    ) {
        for &PolicyChange { ref policy, action } in changes {
            self.rivalries.clear();
            if action == "removed" {
                self.changed_at.remove(&policy.name);
            } else {
                self.changed_at.insert(Arc::clone(&policy.name), now);
                self.warn_if_fail_is_ignored(policy, context, journal);
            }
            journal.report(
                Name::default(),
                Detail::Policy { policy: policy.name.to_string(), action },
            );
        }
    }

    /// Returns when a policy was loaded or last changed, if that was in this run.
    pub fn changed_at(&self, policy: &str) -> Option<Time> {
        self.changed_at.get(policy).copied()
    }

    /// Warns about each policy with `failurePolicy: Fail`, now and whenever one is loaded.
    pub fn note_proxy_ignores_refusals(&mut self, context: &NodeContext, journal: &mut Journal) {
        self.proxy_ignores_refusals = true;
        for policy in context.catalog().policies() {
            self.warn_if_fail_is_ignored(policy, context, journal);
        }
    }

    fn warn_if_fail_is_ignored(
        &self,
        policy: &Policy,
        context: &NodeContext,
        journal: &mut Journal,
    ) {
        if self.proxy_ignores_refusals && policy.fails_in("") && !context.audits(policy) {
            let message = format!(
                "policy {} says failurePolicy: Fail, which the hook proxy only honours with --hook-failure-policy fail",
                policy.name
            );
            journal.warn(Name::default(), message);
        }
    }

    /// Reports each disagreement between two policies once, however many containers it is about.
    pub fn report_rivals(&mut self, managed: Managed<'_>, journal: &mut Journal) {
        for (key, desired) in managed.cgroup().desired() {
            if let Some(message) = describe_rivalry(key, desired)
                && self.rivalries.insert(message.clone())
            {
                journal.warn(managed.name(), message);
            }
        }
    }
}

/// Describes the disagreement, if two policies of the same priority claim different values.
pub fn describe_rivalry(key: &Key, desired: &Desired) -> Option<String> {
    let (winner, loser) = (&desired.winner.as_ref()?.manager, desired.rival.as_ref()?);
    Some(format!(
        "{winner} and {loser} have the same priority and disagree on {key}; {winner} wins by its name"
    ))
}

#[cfg(test)]
mod tests {
    use cgwarden_model::setting::Node;

    use super::*;

    #[test]
    fn a_problem_is_reported_once_until_it_has_gone_away() {
        let (mut status, mut journal) = (PolicyStatus::default(), Journal::default());
        for (problems, warnings) in [(&["a"][..], 1), (&["a", "b"], 1), (&[], 0), (&["a"], 1)] {
            status.set_findings(
                problems.iter().map(ToString::to_string).collect(),
                BTreeSet::new(),
                &mut journal,
            );
            assert_eq!(
                (journal.take_warnings().len(), status.problem_count()),
                (warnings, problems.len())
            );
        }
    }

    #[test]
    fn each_policy_that_differs_is_reported_with_its_time() {
        let (mut status, mut journal, now) =
            (PolicyStatus::default(), Journal::default(), Time::from_secs(9));
        let old = NodeContext::example(
            Node::example_v2(),
            &["priority: 1", "priority: 1", "priority: 1"],
        );
        let new = NodeContext::example(Node::example_v2(), &["priority: 1", "priority: 2"]);
        let changes = PolicyChange::between(old.catalog(), new.catalog());
        status.report_changes(&changes, &new, &mut journal, now);
        let phrases: Vec<_> = changes.iter().map(PolicyChange::describe).collect();
        assert_eq!(phrases, ["policy/p2 was removed", "policy/p1 was changed"]);
        assert_eq!(["p0", "p1", "p2"].map(|name| status.changed_at(name)), [None, Some(now), None]);
        assert_eq!(journal.take_events().len(), 2);
    }
}
