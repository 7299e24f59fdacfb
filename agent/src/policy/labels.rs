//! Kubernetes label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{document::Checker, setting::Invalid};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Requirement {
    /// The label's name.
    key: String,
    operator: Operator,
    /// Needed for `In` and `NotIn`, and not allowed otherwise.
    #[serde(default)]
    values: Vec<String>,
}

/// How the label relates to the values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    /// Also makes sure that nothing in it could change the meaning of [`Self::query`].
    pub(super) fn check(&self, checker: &mut Checker<'_>) {
        Requirement::check_all(&self.match_expressions, checker);
        let plain = self
            .match_labels
            .iter()
            .flat_map(|(key, value)| [key, value])
            .map(|text| ("matchLabels", text));
        let listed = self
            .match_expressions
            .iter()
            .flat_map(|requirement| requirement.values.iter().chain([&requirement.key]));
        for (field, text) in plain.chain(listed.map(|text| ("matchExpressions", text))) {
            if !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
                checker.refuse(field, Invalid::new(text, "a label's name or value"));
            }
        }
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| requirement.is_met(labels))
    }

    /// As the API server and `kubectl --selector` take it.
    pub fn query(&self) -> String {
        let plain = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let listed =
            self.match_expressions.iter().map(
                |Requirement { key, operator, values }| match operator {
                    Operator::In => format!("{key} in ({})", values.join(",")),
                    Operator::NotIn => format!("{key} notin ({})", values.join(",")),
                    Operator::Exists => key.clone(),
                    Operator::DoesNotExist => format!("!{key}"),
                },
            );
        plain.chain(listed).collect::<Vec<_>>().join(",")
    }
}

impl Requirement {
    pub(super) fn check_all(requirements: &[Self], checker: &mut Checker<'_>) {
        for (index, requirement) in requirements.iter().enumerate() {
            let takes_values = matches!(requirement.operator, Operator::In | Operator::NotIn);
            if takes_values == requirement.values.is_empty() {
                let verb = if takes_values { "needs" } else { "takes no" };
                let message = format!("{:?} {verb} values", requirement.operator);
                checker.within("matchExpressions", |checker| checker.refuse(index, message));
            }
        }
    }

    pub(super) fn is_met(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.key);
        let listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
