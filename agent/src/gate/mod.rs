//! What transition rules ask of a pod, and what their answers mean. No I/O.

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

/// A pod that stands at a check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// Another for each pod, stage and version of a policy.
    pub serial: u64,
    pub stage: Stage,
    pub uid: PodUid,
    pub namespace: String,
    pub pod: String,
    pub labels: BTreeMap<String, String>,
    pub skipped_rules: Vec<String>,
    /// The names of the rule objects.
    pub gates: BTreeSet<String>,
    /// Whether a missing one is passed over.
    pub is_removal: bool,
}

/// Why a pod has not passed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub object: String,
    /// `None` if the object itself is the trouble.
    pub rule: Option<String>,
    pub reason: String,
}

/// A rule object, `None` if there is no such, or else why it cannot be read.
pub type Lookup = Result<Option<Arc<TransitionRules>>, String>;

/// What is left to ask once a pod's labels have passed. Budgets come first, and each in order.
#[derive(Debug, Default)]
pub struct Demands {
    /// By object, each rule's limits. With none the pod still takes a slot, since it is unavailable.
    pub budgets: BTreeMap<String, Vec<(String, Availability)>>,
    /// Each with its object and rule.
    pub webhooks: Vec<(String, String, Arc<Webhook>)>,
}

impl Wait {
    pub fn new(object: &str, rule: Option<&str>, reason: impl Into<String>) -> Self {
        Self { object: object.into(), rule: rule.map(Into::into), reason: reason.into() }
    }

    /// `object` or `object/rule`.
    pub fn name(&self) -> String {
        self.rule
            .as_ref()
            .map_or_else(|| self.object.clone(), |rule| format!("{}/{rule}", self.object))
    }
}

impl Check {
    /// Labels are checked before any slot is taken, so that a pod which cannot go holds no other up.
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
                    // After its change a pod is unavailable already, and so costs nothing more.
                    Test::Availability(limits) if self.stage == Stage::PreCheck => demands
                        .budgets
                        .entry(object.clone())
                        .or_default()
                        .extend(applies.then(|| (rule.name.clone(), *limits))),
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
