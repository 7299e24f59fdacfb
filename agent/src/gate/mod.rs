//! Works out what transition rules require of a pod, and interprets budgets and webhook replies.
//! This module does no I/O.

pub mod budget;
pub mod webhook;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cgwarden_model::{
    identity::PodUid,
    policy::{
        TransitionRules,
        transition::{Availability, Stage, Test, Webhook},
    },
};

/// A pod that is waiting at its PreCheck or PostCheck.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// A number that is different for each pod, stage and version of a policy.
    pub serial: u64,
    pub stage: Stage,
    pub uid: PodUid,
    pub namespace: String,
    pub pod: String,
    pub labels: BTreeMap<String, String>,
    pub skipped_rules: Vec<String>,
    /// The names of the rule objects.
    pub gates: BTreeSet<String>,
    /// Whether the change is a removal, for which a missing rule object is skipped.
    pub is_removal: bool,
}

/// Why a pod has not passed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub object: String,
    /// The rule that the pod has not passed. It is `None` if the problem is with the rule object as
    /// a whole.
    pub rule: Option<String>,
    pub reason: String,
}

/// The result of looking up a rule object. It is `Ok(None)` if the object does not exist, and an
/// error says why it cannot be read.
pub type Lookup = Result<Option<Arc<TransitionRules>>, String>;

/// The rules that a pod still has to pass after its label checks. The budgets are evaluated before
/// the webhooks, and both in order.
#[derive(Debug, Default)]
pub struct Demands {
    /// The name and the limits of each availability rule, by rule object. A pod to which no limit
    /// applies still takes a slot, because it becomes unavailable.
    pub budgets: BTreeMap<String, Vec<(String, Availability)>>,
    /// The webhooks to call, each with the names of its rule object and its rule.
    pub webhooks: Vec<(String, String, Arc<Webhook>)>,
}

impl Wait {
    pub fn new(object: &str, rule: Option<&str>, reason: impl Into<String>) -> Self {
        Self { object: object.into(), rule: rule.map(Into::into), reason: reason.into() }
    }

    /// Returns what the pod is waiting for, as `object` or `object/rule`.
    pub fn name(&self) -> String {
        self.rule
            .as_ref()
            .map_or_else(|| self.object.clone(), |rule| format!("{}/{rule}", self.object))
    }
}

impl Check {
    /// Checks the pod's labels, and returns the remaining rules. Labels are checked before any slot
    /// is taken, so that a pod which cannot pass does not block others.
    pub fn demands<'a>(&self, lookup: impl Fn(&str) -> &'a Lookup) -> Result<Demands, Wait> {
        let mut demands = Demands::default();
        for object in &self.gates {
            let rules = match lookup(object) {
                Ok(Some(rules)) if rules.selector.matches(&self.labels) => &rules.rules,
                Ok(None) if !self.is_removal => {
                    return Err(Wait::new(
                        object,
                        None,
                        format!(
                            "no such PodTransitionRule is in a file or in the namespace {}",
                            self.namespace
                        ),
                    ));
                }
                Ok(_) => continue,
                Err(why) => return Err(Wait::new(object, None, why)),
            };
            for rule in rules.iter().filter(|rule| rule.stage == self.stage) {
                let applies =
                    !self.skipped_rules.contains(&rule.name) && rule.filter.matches(&self.labels);
                match &rule.test {
                    // Budgets only apply at the PreCheck. After its change a pod already counts as
                    // unavailable.
                    Test::Availability(limits) if self.stage == Stage::PreCheck => {
                        let budget = demands.budgets.entry(object.clone()).or_default();
                        if applies {
                            budget.push((rule.name.clone(), *limits));
                        }
                    }
                    Test::Labels(required) if applies && !required.matches(&self.labels) => {
                        return Err(Wait::new(
                            object,
                            Some(&rule.name),
                            format!("its labels do not match {}", required.query()),
                        ));
                    }
                    Test::Webhook(webhook) if applies => demands.webhooks.push((
                        object.clone(),
                        rule.name.clone(),
                        Arc::clone(webhook),
                    )),
                    _ => {}
                }
            }
        }
        Ok(demands)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(stage: Stage) -> Check {
        Check {
            serial: 0,
            stage,
            uid: PodUid::new("u").unwrap(),
            namespace: "shop".into(),
            pod: "web".into(),
            labels: [("app".into(), "web".into())].into(),
            skipped_rules: vec!["skipped".into()],
            gates: ["careful".into()].into(),
            is_removal: false,
        }
    }

    #[test]
    fn a_rule_counts_at_its_stage_unless_it_is_skipped_filtered_or_disabled() {
        let never = "labelCheck: {requires: {matchExpressions: [{key: app, operator: NotIn, values: [web, db]}]}}";
        let rules = Ok(Some(TransitionRules::example(&format!(
            "{{name: skipped, {never}}}, {{name: off, disabled: true, {never}}}, {{name: after, stage: PostCheck, {never}}},
             {{name: others, filter: {{labelSelector: {{matchLabels: {{app: db}}}}}}, availablePolicy: {{maxUnavailableValue: 1}}}},
             {{name: ask, webhook: {{clientConfig: {{url: 'http://a'}}}}}}"
        ))));
        let Demands { budgets, webhooks } = check(Stage::PreCheck).demands(|_| &rules).unwrap();
        assert_eq!((budgets, &*webhooks[0].1), ([("careful".into(), Vec::new())].into(), "ask"));
        let wait = check(Stage::PostCheck).demands(|_| &rules).unwrap_err();
        assert_eq!(
            wait,
            Wait::new("careful", Some("after"), "its labels do not match app notin (web,db)")
        );
    }

    #[test]
    fn a_missing_object_blocks_all_but_a_removal() {
        let (missing, unread) = (Ok(None), Err("away".into()));
        let removal = Check { is_removal: true, ..check(Stage::PreCheck) };
        assert!(
            check(Stage::PreCheck).demands(|_| &missing).unwrap_err().reason.contains("no such")
        );
        assert!(removal.demands(|_| &missing).is_ok() && removal.demands(|_| &unread).is_err());
    }
}
