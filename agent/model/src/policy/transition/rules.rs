//! A `PodTransitionRule` after validation.

use std::sync::Arc;

use super::{Webhook, spec};
use crate::{
    document::Checker,
    policy::{LabelSelector, manifest::Body},
    setting::{Invalid, quote},
};

/// A valid `PodTransitionRule`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransitionRules {
    /// The pods that the rules apply to.
    pub selector: LabelSelector,
    /// The rules, leaving out those that can never run.
    pub rules: Vec<Rule>,
}

/// One check that a pod must pass during a gated change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The rule's name.
    pub name: String,
    /// When the check runs.
    pub stage: Stage,
    /// Restricts the rule to some of the selected pods.
    pub filter: LabelSelector,
    /// What is checked.
    pub test: Test,
}

/// The point in a gated change at which a rule is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Stage {
    /// Before the change is applied.
    PreCheck,
    /// After the change is applied.
    PostCheck,
}

/// The condition that a rule checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// Enough of the selected pods must stay available.
    Availability(Availability),
    /// The pod's labels must match this selector.
    Labels(LabelSelector),
    /// This webhook must approve the pod.
    Webhook(Arc<Webhook>),
}

/// A disruption budget over the selected pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Availability {
    /// The most pods that may be unavailable at once.
    pub max_unavailable: Option<Count>,
    /// The fewest pods that must stay available.
    pub min_available: Option<Count>,
}

/// A number of pods, either absolute or relative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// An absolute number of pods.
    Pods(u32),
    /// A percentage of the selected pods.
    Percent(u32),
}

impl Count {
    fn parse(text: &str) -> Result<Self, Invalid> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(number) => number.trim().parse().map(Self::Percent),
            None => text.trim().parse().map(Self::Pods),
        };
        parsed.map_err(|_| Invalid::new(text, "a number of pods or a percentage"))
    }

    /// Returns the number of pods, given the total. A percentage rounds down.
    pub fn of(self, pods: usize) -> usize {
        match self {
            Self::Pods(count) => count as usize,
            Self::Percent(percent) => pods * percent as usize / 100,
        }
    }
}

impl TransitionRules {
    pub(in crate::policy) fn compile(checker: &mut Checker<'_>) -> Option<Self> {
        let Body { spec: spec::Spec { selector, rules } } = checker.read()?;
        checker.within("spec", |checker| {
            checker.within("selector", |checker| selector.check(checker));
            let compile = |(index, rule)| {
                checker.item("rules", index, |checker| Rule::compile(rule, checker))
            };
            Some(Self {
                rules: rules.into_iter().enumerate().filter_map(compile).collect(),
                selector,
            })
        })
    }
}

impl Rule {
    fn compile(given: spec::Rule, checker: &mut Checker<'_>) -> Option<Self> {
        let spec::Rule {
            name,
            disabled,
            stage,
            conditions,
            filter,
            available_policy,
            label_check,
            webhook,
        } = given;
        if name.is_empty() {
            checker.refuse("name", "must not be empty");
        }
        let filter = filter.and_then(|filter| filter.label_selector).unwrap_or_default();
        checker.within("filter", |checker| {
            checker.within("labelSelector", |checker| filter.check(checker))
        });
        let tests = [
            available_policy.map(|given| {
                checker.within("availablePolicy", |checker| availability(given, checker))
            }),
            label_check.map(|spec::LabelCheck { requires }| {
                checker.within("labelCheck", |checker| {
                    checker.within("requires", |checker| requires.check(checker))
                });
                Some(Test::Labels(requires))
            }),
            webhook.map(|given| {
                checker
                    .within("webhook", |checker| Webhook::compile(given, checker))
                    .map(Arc::new)
                    .map(Test::Webhook)
            }),
        ];
        match tests.iter().flatten().count() {
            0 => checker.note(
                "name",
                "this rule has no availablePolicy, labelCheck or webhook, so it never runs",
            ),
            1 => {}
            _ => checker.note(
                "name",
                "only the first of this rule's availablePolicy, labelCheck and webhook runs",
            ),
        }
        let stage = match stage.as_deref() {
            None | Some("PreCheck" | "PreTrafficOff") => Stage::PreCheck,
            Some("PostCheck") => Stage::PostCheck,
            Some(other) => {
                checker.note(
                    "stage",
                    format!(
                        "{} is not PreCheck or PostCheck, so this rule never runs",
                        quote(other)
                    ),
                );
                return None;
            }
        };
        if !conditions.is_empty() {
            checker.note("conditions", "no pod has any condition, so this rule never runs");
        }
        let test = tests.into_iter().flatten().next()??;
        (!disabled && conditions.is_empty()).then_some(Self { name, stage, filter, test })
    }
}

fn availability(given: spec::Availability, checker: &mut Checker<'_>) -> Option<Test> {
    if given.max_unavailable_policy.or(given.min_available_policy).is_some() {
        checker.note(
            "maxUnavailablePolicy",
            "this and minAvailablePolicy are ignored, as by Kuperator",
        );
    }
    let count = |flat: Option<String>, nested: Option<spec::Nested>| {
        flat.or(nested.map(|nested| nested.value)).map(|text| Count::parse(&text)).transpose()
    };
    let max = count(given.max_unavailable_value, given.max_unavailable).and_then(|max| match max {
        Some(Count::Pods(0) | Count::Percent(0)) => {
            Err(Invalid("0 would let no pod change".into()))
        }
        max => Ok(max),
    });
    let min = count(given.min_available_value, given.min_available);
    if (&max, &min) == (&Ok(None), &Ok(None)) {
        checker.refuse("maxUnavailableValue", "this or minAvailableValue is required");
    }
    let (max, min) =
        (checker.take("maxUnavailableValue", max), checker.take("minAvailableValue", min));
    Some(Test::Availability(Availability { max_unavailable: max?, min_available: min? }))
}

#[cfg(any(test, feature = "examples"))]
impl TransitionRules {
    /// Builds an object for tests that selects every pod, from the contents of its list of rules.
    pub fn example(rules: &str) -> Arc<Self> {
        use crate::policy::{Kind, Object};

        match Object::example(Kind::Rules, "careful", &format!("selector: {{}}, rules: [{rules}]"))
            .expect("an example is valid")
            .0
        {
            Object::Rules(rules) => rules,
            other => panic!("{other:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{FailurePolicy, Kind, Object};

    fn load(rules: &str) -> Result<Vec<String>, Vec<String>> {
        Object::example(Kind::Rules, "careful", &format!("selector: {{}}, rules: [{rules}]"))
            .map(|(_, notes)| notes)
    }

    #[test]
    fn the_manuals_spelling_reads_like_the_definitions() {
        let defined = "{name: a, availablePolicy: {maxUnavailableValue: 50%, minAvailableValue: 2}}, {name: b, labelCheck: {requires: {}}}";
        let manual = "{name: a, stage: PreTrafficOff, availablePolicy: {maxUnavailable: {value: 50%}, minAvailable: {value: '2'}}},
                      {name: b, labelCheck: {requirs: {}}}";
        assert_eq!(TransitionRules::example(defined), TransitionRules::example(manual));
    }

    #[test]
    fn a_webhook_has_the_manuals_defaults() {
        let rules = TransitionRules::example(
            "{name: a, webhook: {clientConfig: {url: 'https://a/b', caBundle: Cg==, poll: {url: 'http://a/c'}}}}",
        );
        let Test::Webhook(webhook) = &rules.rules[0].test else { panic!() };
        let poll = webhook.poll.as_ref().unwrap();
        assert_eq!((webhook.on_failure, webhook.endpoint.roots.len()), (FailurePolicy::Fail, 0));
        assert_eq!(
            [webhook.interval, poll.interval, poll.timeout].map(|time| time.as_secs()),
            [5, 5, 60]
        );
    }

    #[test]
    fn a_rule_that_can_never_run_loads_with_a_note() {
        for (rule, note) in [
            ("stage: Precheck, labelCheck: {requires: {}}", Some("is not PreCheck")),
            ("conditions: [x], labelCheck: {requires: {}}", Some("no pod has any condition")),
            ("stage: PreCheck", Some("has no availablePolicy")),
            ("disabled: true, labelCheck: {requires: {}}", None),
        ] {
            let rule = format!("{{name: a, {rule}}}");
            assert_eq!(TransitionRules::example(&rule).rules, []);
            assert_eq!(
                load(&rule).unwrap().first().map(|found| found.contains(note.unwrap())),
                note.map(|_| true)
            );
        }
    }

    #[test]
    fn problems_are_reported_together() {
        let problems = load(
            "{name: a, availablePolicy: {maxUnavailableValue: 0, minAvailableValue: most}}, {name: b, availablePolicy: {}},
             {name: c, filter: {labelSelector: {matchLabels: {a: 'b,c'}}}, webhook: {clientConfig: {url: 'ftp://a', caBundle: YQ==},
              parameters: [{key: k, valueFrom: {fieldRef: {fieldPath: 'spec.containers[0]'}}}]}}",
        ).unwrap_err();
        let causes = [
            "0 would let",
            "\"most\"",
            "is required",
            "\"b,c\"",
            "http or https",
            "PEM",
            "a field path",
        ];
        assert!(
            problems.len() == causes.len()
                && problems.iter().zip(causes).all(|(found, cause)| found.contains(cause)),
            "{problems:#?}"
        );
    }
}
